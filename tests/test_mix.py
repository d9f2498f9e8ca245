"""--shuffle and --mix: the order of the batches, and runs on them."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from corpora import counting, write
from helpers import (
    ROOT,
    TINY,
    Runner,
    assert_same_run,
    board,
    options,
    records,
    saved,
    summary,
)
from hypothesis import given
from hypothesis import strategies as st
from tiny_base import CHATS, write_jsonl

import train
from utils.build import load_data
from utils.commands.ranking import best_step
from utils.commands.runs import read_run
from utils.config.options import recorded
from utils.config.resolve import resolve
from utils.text import corpus as corpus_module
from utils.text.batches import IGNORE, Corpus
from utils.text.cache import Split
from utils.text.mix import Mix, _apportion
from utils.text.resuming import check_same_data
from utils.text.shuffle import permuted
from utils.text.tokenizers import Bytes

STRIDE = 10**7  # in a counting mix, source i has the tokens from i * STRIDE


def counting_mix(weights, sizes=None, **changes):
    o = options(mix={f"s{i}": weight for i, weight in enumerate(weights)}, **changes)
    sizes = sizes or [100_000] * len(weights)
    return Mix({f"s{i}": counting(n, i * STRIDE) for i, n in enumerate(sizes)}, o.mix), o


def targets(data, o, numbers):
    return torch.stack([data.train_batch(o, number).targets for number in numbers])


def assert_rows_go_on_unless_announced(batches):
    for before, batch in itertools.pairwise(batches):
        assert batch.first or torch.equal(batch.inputs[:, 0], before.targets[:, -1])


@given(st.integers(1, 300), st.integers(0, 9))
def test_permuted_is_a_permutation(n, key):
    assert sorted(permuted(place, n, key) for place in range(n)) == list(range(n))


def test_permutations_are_even_and_do_not_change_between_releases():
    landed = Counter((place, permuted(place, 5, key)) for key in range(2000) for place in range(5))
    assert len(landed) == 25 and all(330 < count < 470 for count in landed.values())
    assert abs(np.corrcoef(range(5000), [permuted(place, 5000, 0) for place in range(5000)])[0, 1]) < 0.05
    assert [permuted(place, 10**12, 1111, 0) for place in range(2)] == [508675288213, 473772456411]


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 300), st.integers(1, 9), st.integers(0, 9))
def test_a_shuffled_epoch_sees_the_tokens_of_a_plain_one_once(rows, tgt_len, more, shuffle, epoch):
    plain, o = (options(batch_size=rows, tgt_len=tgt_len, shuffle=k) for k in (None, shuffle))
    data = counting(rows * tgt_len + more)
    steps = data.batches_per_epoch(o)
    numbers = range(epoch * steps, (epoch + 1) * steps)
    assert torch.equal(*(targets(data, x, numbers).flatten().sort().values for x in (plain, o)))
    batches = [data.train_batch(o, number) for number in numbers]
    assert [batch.first for batch in batches] == [index % shuffle == 0 for index in range(steps)]
    assert all(torch.equal(batch.targets, batch.inputs + 1) for batch in batches)
    assert_rows_go_on_unless_announced(batches)


def test_the_order_differs_by_epoch_and_by_seed_and_rows_leave_their_part():
    data, o = counting(4 * 8 * 100 + 1), options(batch_size=4, tgt_len=8, shuffle=1)
    first, second = targets(data, o, range(100))[..., 0], targets(data, o, range(100, 200))[..., 0]
    other_seed = targets(data, options(batch_size=4, tgt_len=8, shuffle=1, seed=2), range(100))[..., 0]
    assert (first == second).sum() < 10 and (first == other_seed).sum() < 10
    assert set((first[:, 0] // 800).tolist()) == {0, 1, 2, 3}


def test_a_batch_of_a_vast_corpus_is_found_at_once():
    class Positions:
        def __len__(self):
            return 10**15

        def __getitem__(self, at):
            return np.arange(at.start, at.stop)

    data = Corpus(Bytes(), {"train": Split(Positions(), "")}, {})
    o = options(mix={"a": 1, "b": 2}, shuffle=4)
    for vast in (data, Mix({"a": data, "b": data}, o.mix)):
        assert_rows_go_on_unless_announced([vast.train_batch(o, 10**12 + i) for i in range(6)])


@pytest.mark.parametrize(
    ("weights", "rows", "start"),
    [([3, 1], 1, 0), ([0.7, 0.2, 0.1], 2, 777), ([499, 1], 4, 0), ([1, 2, 3, 5, 8, 13, 0], 3, 5)],
)
def test_the_tokens_follow_the_weights(weights, rows, start):
    data, o = counting_mix(weights, batch_size=rows, tgt_len=2)
    sources = targets(data, o, range(start, start + 1000)).flatten() // STRIDE
    drawn = np.bincount(sources, minlength=len(weights)) / len(sources)
    assert np.abs(drawn - np.divide(weights, sum(weights))).max() < 0.003
    assert (drawn > 0).tolist() == [weight > 0 for weight in weights]


@given(st.lists(st.sampled_from([1, 1, 1, 2, 7, 600]), min_size=1, max_size=100), st.integers(0, 10**6))
def test_however_many_sources_there_are_none_is_two_blocks_off(weights, blocks):
    quotas = tuple(enumerate(sorted(weights, reverse=True)))
    now, then = dict(_apportion(blocks, quotas)), dict(_apportion(blocks + 1, quotas))
    assert all(abs(now[i] - blocks * weight / sum(weights)) < 2 for i, weight in quotas)
    assert sum(now.values()) == blocks and sum(abs(then[i] - now[i]) for i in now) == 1


def test_each_pass_and_each_seed_reads_a_source_in_a_new_order():
    data, o = counting_mix([1], [203], batch_size=1, tgt_len=2, mem_len=0)
    assert o.shuffle == 1 and data.batches_per_epoch(o) == 101
    first, second = (targets(data, o, range(start, start + 101))[:, 0, 0] for start in (0, 101))
    other_seed = targets(*counting_mix([1], [203], batch_size=1, tgt_len=2, mem_len=0, seed=2), range(101))[:, 0, 0]
    for other in (second, other_seed, first.sort().values):
        assert (first == other).sum() < 9 and torch.equal(first.sort().values, other.sort().values)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 4))
def test_a_row_stays_in_its_source_until_that_is_announced(weights, rows, shuffle):
    data, o = counting_mix(weights, [200] * len(weights), batch_size=rows, tgt_len=3, shuffle=shuffle)
    batches = [data.train_batch(o, number) for number in range(30)]
    assert [batch.first for batch in batches] == [number % shuffle == 0 for number in range(30)]
    assert all(batch.inputs.shape == (rows, 3) and torch.equal(batch.targets, batch.inputs + 1) for batch in batches)
    assert_rows_go_on_unless_announced(batches)


def test_a_small_source_repeats_evenly_as_often_as_is_printed():
    data, o = counting_mix([2, 1, 1], [100_000, 81, 6], batch_size=4, tgt_len=4, shuffle=2, max_steps=100)
    seen = Counter(targets(data, o, range(100)).flatten().tolist())
    assert {seen[token] for token in seen if token < STRIDE} == {1}
    assert {seen[STRIDE + i] for i in range(1, 81)} == {5}
    assert {seen[2 * STRIDE + i] for i in range(6)} == {66, 67}
    assert (
        "s1: 25% of the weight; the run's 100 steps draw 400 tokens, and so read it 5.00 times"
        in data.describe_epoch(o)
    )


def test_only_the_weights_proportions_count():
    (a, of_a), (b, of_b) = counting_mix([3, 1]), counting_mix([0.3, 0.1])
    assert torch.equal(targets(a, of_a, range(40)), targets(b, of_b, range(40)))


def test_after_a_change_of_weights_each_source_goes_on_where_it_was():
    sizes, same = [801, 801], {"batch_size": 4, "tgt_len": 4, "shuffle": 2}
    before, of_before = counting_mix([3, 1], sizes, **same)
    earlier = [{"until_step": 40, "until_batch": 49, "mix": {"s0": 3, "s1": 1}}]
    after, of_after = counting_mix([1, 3], sizes, earlier_options=earlier, **same)
    assert torch.equal(targets(after, of_after, range(50)), targets(before, of_before, range(50)))  # to the round's end
    assert (targets(after, of_after, range(50, 100)) >= STRIDE).float().mean() == 0.75
    assert len(set(targets(after, of_after, range(100)).flatten().tolist())) == 1600


def two_sources(folder):
    """The options of a run on two sources, of which my-code has no validation split."""
    write(folder, {"my-code/a.py": (ROOT / "globals.py").read_text()})
    mix = f"{{{ROOT / 'data'}: 3, {folder / 'my-code'}: 1}}"
    return TINY | {"data": None, "mix": mix, "shuffle": 3, "eval_interval": 4, "max_steps": 10}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The folder and the options of a run on a mix that never stopped. Tests only read it."""
    folder = tmp_path_factory.mktemp("mix")
    base = two_sources(folder) | {"exact_reduce": True, "micro_batch_size": 3}
    Runner(folder)("straight", base=base)
    return folder / "straight", base


def test_sources_of_each_kind_share_a_tokenizer_and_a_new_weight_tokenizes_nothing(tmp_path, monkeypatch):
    write(tmp_path, {"a/x.txt": "one two\n" * 99, "b/x.txt": "three\n" * 99, "c.jsonl": '{"text": "four"}\n' * 99})
    paths = [str(tmp_path / name) for name in ("a/x.txt", "b/x.txt", "c.jsonl")]
    first = load_data(options(mix=dict.fromkeys(paths, 1), tokenizer="word"))
    assert {"one", "three", "four"} < set(first.tokenizer.words)
    assert first.parts("valid") == dict.fromkeys(("valid/a/x.txt", "valid/b/x.txt", "valid/c.jsonl"), 1 / 3)
    with monkeypatch.context() as patch:
        patch.setattr(corpus_module, "stage", None)
        second = load_data(options(mix=dict(zip(paths[::-1], (0, 2, 9), strict=True)), tokenizer="word"))
    assert second.identity() == first.identity() and second.tokenizer.digest == first.tokenizer.digest

    np.save(tmp_path / "ids.npy", list(b"ids " * 99))
    with_ids = {paths[0]: 1, str(tmp_path / "ids.npy"): 1}
    assert "ids ids" in load_data(options(mix=with_ids, vocab_size=256)).preview()
    with pytest.raises(ValueError, match="needs the same tokenizer"):
        load_data(options(mix=with_ids, tokenizer="bpe"))


def test_sources_may_have_different_fields_and_never_train_on_what_another_holds_out(tmp_path, monkeypatch, said):
    files = {"code/1.jsonl": '{"content": "code "}\n' * 9, "web/1.txt": "web " * 9, "web/2.txt": "held out"}
    monkeypatch.chdir(write(tmp_path, files | {"wiki/train.txt": "wiki " * 9, "wiki/test.txt": "held out"}))
    data = load_data(options(mix={"code": 1, "web/*.txt": 1, "wiki": 0}, text_field="content"))
    assert "code \ncode" in data.preview() and "held" not in data.preview() and "web/2.txt" in said.text
    assert data.parts("valid") == {"valid/code": 0.5, "valid/web/*.txt": 0.5, "valid/wiki": 0}
    assert data.parts("test") == {"test/wiki": 1} and "without that split: code, web/*.txt" in data.describe()[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mix": "{a:3, b:1}"}, "after a colon and a space"),
        ({"mix": "{a: 1, a: 2}"}, "each path once"),
        ({"mix": "{a: 1, ./a/: 2}"}, "each path once"),
        ({"mix": "[a, b]"}, "with its weight"),
        ({"mix": "{a: -1}"}, "weight of a a number, 0 or more"),
        ({"mix": "{a: .inf}"}, "weight of a"),
        ({"mix": "{a: 0}"}, "a weight above 0"),
        ({"mix": "{a: 1}", "data": "a"}, "--data and --mix"),
        ({"mix": "{a: 1}", "valid_data": "a"}, "own validation split"),
        ({"mix": "{a: 1}", "shuffle": 0}, "give 1 or more"),
        ({"mix": "{a: 1}", "max_epoch_batches": 2}, "no epoch in common"),
        ({"mix": "{a: 1}", "text_field": "typo"}, "no source of --mix has that field"),
        ({"mix": "{a: 1, typo: 1}"}, "--mix: typo does not exist"),
        ({"mix": "{a: 1, a/x.txt: 1}"}, "a part of both"),
    ],
    ids=str,
)
def test_refusals(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(write(tmp_path, {"a/x.txt": "text"}))
    with pytest.raises(ValueError, match=message):
        load_data(options(**changes))


def test_a_path_keeps_its_spelling_in_a_config_and_data_replaces_its_mix(tmp_path):
    write(tmp_path, {"job.yaml": "mix:\n  -my-books/2024: 1e-3\n  no: 2\n"})
    assert train.parse_args([f"--config={tmp_path}/job.yaml"]).mix == {"-my-books/2024": 0.001, "no": 2}
    assert recorded(train.parse_args([f"--config={tmp_path}/job.yaml", "--data=a"]))["mix"] is None


def test_a_mix_resumes_exactly_on_two_workers_and_logs_each_source_once(run, straight, tmp_path):
    logdir, base = straight
    killed = "before(train.run.Folder, 'save', lambda *_: g.state.step == 8 and send(9))"  # just after it evaluated
    run("killed", base=base, edit=killed, code=-9, save_interval=4)
    run("killed", base=base, resume=True, workers=2)
    assert_same_run(logdir, tmp_path / "killed")

    whole, a, b = (records(tmp_path / "killed", split) for split in ("valid", "valid/data", "valid/my-code"))
    assert [record["step"] for record in a] == [step for step, _ in board(tmp_path / "killed", "valid/data/loss")]
    assert [record["step"] for record in a] == [4, 8, 10] and len(records(tmp_path / "killed", "test/data")) == 1
    assert [r["loss"] for r in whole] == [0.75 * x["loss"] + 0.25 * y["loss"] for x, y in zip(a, b, strict=True)]
    assert saved(tmp_path / "killed")["plateau"]["best_loss"] == min(record["loss"] for record in whole[:2])

    assert whole[0]["bits_per_byte"] == pytest.approx(whole[0]["loss"] / np.log(2))


def test_eval_scores_what_a_source_held_out_and_all_of_a_new_one(run, straight, tmp_path):
    logdir, _ = straight
    whole, first, code = (records(logdir, split)[-1] for split in ("valid", "valid/data", "valid/my-code"))
    evaluate = "--eval", f"--init_from={logdir}/checkpoint-10"
    run.command(*evaluate, "--logdir=same", "--token_losses=losses.npy")
    losses = np.load(tmp_path / "losses.npy")
    assert summary(tmp_path / "same")["valid_loss"] == pytest.approx(whole["loss"])
    assert losses[: first["targets"]].mean() == pytest.approx(first["loss"]) and len(losses) == whole["targets"]

    my_code = logdir.parent / "my-code"
    write(tmp_path, {"new.txt": "x" * 99, "copy.py": (my_code / "a.py").read_text()})
    out = run.command(*evaluate, "--logdir=other", f"--mix={{{my_code}: 1, new.txt: 1, copy.py: 0}}").out
    scored = {part["split"]: part["targets"] for part in summary(tmp_path / "other")["valid_parts"]}
    assert scored["valid/my-code"] == code["targets"] and scored["valid/new.txt"] == 98
    assert "was trained on copy.py" in out


def test_a_tuned_batch_size_keeps_the_shuffle_that_it_began_with(run, tmp_path):
    one_row = "from utils.run import tuning; tuning.WORTHWHILE = 1e9"
    run("a", base=two_sources(tmp_path), shuffle=None, batch_size="auto", max_steps=1, max_new_tokens=0, edit=one_row)
    again = resolve(train.parse_args([f"--config={tmp_path}/a/config.yaml"]), workers=1)
    assert saved(tmp_path / "a")["resolved"]["shuffle"] == 4
    assert (again.batch_size, again.shuffle) == (1, 4)  # and not 2, the default for one row


def test_new_weights_hold_from_a_resume_and_the_config_repeats_the_run(run, tmp_path):
    # With no rate, the second evaluation is a plateau, and then steps read two batches.
    plateau = {"lr": 0, "eval_interval": 1, "patience": 0, "increase_batch_on_plateau": 1}
    base = two_sources(tmp_path) | plateau | {"max_new_tokens": 0}
    run("a", base=base, stop_at_step=6)
    assert saved(tmp_path / "a")["cursor"] > 6
    (tmp_path / "moved").mkdir()
    (tmp_path / "my-code").rename(tmp_path / "moved/my-code")
    annealed = f"--mix={{moved/my-code: 1, {ROOT / 'data'}: 0}}"
    shows_rows = "before(train, 'forward_backward', lambda b: print('rows', b[-1].inputs.tolist()))"
    run.command("--resume", "--logdir=a", annealed, "--lr=0.01", "--stop_at_step=8")
    out = run.command("--resume", "--logdir=a", edit=shows_rows).out
    rows = [row for line in out.splitlines() if line.startswith("rows") for row in json.loads(line[5:])]
    assert len(rows) == 12 and all(bytes(row) in (ROOT / "globals.py").read_bytes() for row in rows)
    state = saved(tmp_path / "a")
    assert state["plateau"]["best_step"] > 6 and state["options"]["earlier_options"][0]["until_batch"] > 6

    assert len(state["health"]["recent"]) == 4
    assert best_step(read_run(str(tmp_path / "a"))) == state["plateau"]["best_step"]

    (tmp_path / "moved").rename(tmp_path / "moved-again")
    run.command("--config=a/config.yaml", "--logdir=again", annealed.replace("moved", "moved-again"))
    assert_same_run(tmp_path / "a", tmp_path / "again")
    with pytest.raises(ValueError, match="sources have changed"):
        check_same_data(state["data"], load_data(options(mix={str(tmp_path / "moved-again/my-code"): 1})).identity())


def test_chats_mix_with_text_by_their_targets(run, job, tmp_path):
    write(tmp_path, {"text.txt": "What is 7 plus 2? " * 200})
    write_jsonl(tmp_path / "chats.jsonl", [chat | {"text": "not this"} for chat in CHATS])
    base = job | {"data": None, "mix": f"{{{tmp_path}/chats.jsonl: 1, {tmp_path}/text.txt: 3}}", "max_steps": 4}
    o = options(**base)
    data = load_data(o)
    rows = targets(data, o, range(500)).flatten(0, 1)
    counts = (rows != IGNORE).sum(-1)
    assert counts[counts == o.tgt_len].sum() / counts.sum() == pytest.approx(0.75, abs=0.01)
    chat_rows = [tuple(row) for row in rows.tolist() if IGNORE in row]
    assert len(set(chat_rows)) > len(load_data(options(**job)).plan)  # each pass packs them anew
    run.resumes_exactly([2], base=base, max_new_tokens=0)
    assert records(tmp_path / "broken", "valid/chats.jsonl") and records(tmp_path / "broken", "valid/text.txt")
