"""From conversations to rows: forms, templates, what is trained on, and packing."""

import json
import re

import pytest
from helpers import SHARED, needs_shared, options
from hypothesis import given
from hypothesis import strategies as st
from tiny_base import BRACKETS, CHATS, PAIRS, SPECIAL, make_base, openai, sharegpt, write_jsonl

import train
from utils.build import load_data
from utils.config.resolve import resolve
from utils.errors import Refusal
from utils.finetune.packing import pack_in_order, pack_tightly
from utils.text.batches import IGNORE


@pytest.fixture
def load(job, tmp_path):
    def load(records=None, **changes):
        data = {} if records is None else {"data": write_jsonl(tmp_path / "chats.jsonl", records)}
        o = options(**job | {"val_set_size": 0} | data | changes)
        return load_data(o), o

    return load


def texts(chats, split="train"):
    """Each sample's (whole text, trained text)."""
    decode = chats.tokenizer.decode
    return [(decode(s.ids.tolist()), decode(s.ids[s.trained].tolist())) for s in chats.splits[split]]


def test_answers_and_their_ends_are_trained_and_nothing_else(load):
    record = openai("Hi", " Hello\n", "Bye", "Farewell é")
    record["messages"].insert(0, {"role": "system", "content": [{"type": "text", "text": "Be kind"}]})
    chats, _ = load([record])
    turns = "system\nBe kind", "user\nHi", "assistant\n Hello\n", "user\nBye", "assistant\nFarewell é"
    whole = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert texts(chats) == [(whole, " Hello\n<|im_end|>Farewell é<|im_end|>")]
    assert "assistant\n[[Farewell é<|im_end|>]]\n" in chats.preview()


def test_the_tokenizers_own_template_where_pad_is_eos(load, tmp_path):
    base = make_base(tmp_path / "base", template=BRACKETS)
    chats, o = load(
        [sharegpt(" Hi", "It is 3. ", "More", "No"), sharegpt("a", "b")], base_model=base, chat_template=None
    )
    whole, trained = texts(chats)[0]
    assert whole == "<|endoftext|>[INST] Hi [/INST] It is 3. <|endoftext|>[INST] More [/INST] No <|endoftext|>"
    assert trained.replace(" ", "") == "Itis3.<|endoftext|>No<|endoftext|>"
    assert (chats.train_batch(o, 0).targets == 0).sum() == 3  # each answer's end, and none of the padding


def test_a_template_that_insists_on_a_system_message(load, tmp_path):
    strict = "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}" + BRACKETS
    base = {"base_model": make_base(tmp_path / "base", template=strict), "chat_template": None}
    chats, _ = load([sharegpt("a", "b") | {"system": "c"}], **base)
    assert chats.tokenizer.decode(chats.tokenizer.encode_prompt("a")).endswith("[INST] a [/INST]")
    with pytest.raises(Refusal, match="line 1: the chat template rejects it: no system"):
        load([sharegpt("a", "b")], **base)


def test_scoring_a_folder_of_chats_takes_its_test_split(job, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", CHATS[:5])
    write_jsonl(tmp_path / "test.jsonl", CHATS[5:7])
    chats = load_data(options(**job | {"data": tmp_path}), to_score=True)
    assert len(texts(chats, "test")) == 2 and not chats.can_score("valid")


def test_a_special_tokens_name_in_a_message_stays_text(load):
    name = "".join(SPECIAL)
    chats, _ = load([sharegpt(f"say {name}", f"{name} said")])
    (sample,) = chats.splits["train"]
    assert [int((sample.ids == i).sum()) for i in range(3)] == [0, 2, 2]
    assert texts(chats)[0][1] == f"{name} said<|im_end|>"
    assert sum(i < 3 for i in chats.tokenizer.encode_prompt(name)) == 3


def test_every_form_and_format_gives_the_same_samples(load, tmp_path):
    import pyarrow.parquet

    records = [sharegpt(*pair) for pair in PAIRS]
    expected = texts(load(records)[0])
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2), encoding="utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    write_jsonl(tmp_path / "b.jsonl", [openai(*pair) for pair in PAIRS])
    (tmp_path / "array.jsonl").write_text(json.dumps(records))
    for name in ("a.json", "a.parquet", "b.jsonl", "array.jsonl"):
        assert texts(load(data=tmp_path / name)[0]) == expected

    renamed = [{"talk": [{"who": "human", "said": q}, {"who": "gpt", "said": a}]} for q, a in PAIRS]
    fields = {"field_messages": "talk", "message_field_role": "who", "message_field_content": "said"}
    entry = {"path": write_jsonl(tmp_path / "c.jsonl", renamed), **fields}
    slices = [entry | {"split": "train[:50%]"}, entry | {"split": "train[-2:]"}]
    assert texts(load(data=None, datasets=slices)[0]) == expected[:12] + expected[-2:]


def test_a_name_that_is_no_file_is_asked_of_the_hub(load, monkeypatch):
    import datasets

    asked = []
    table = datasets.Dataset.from_list(CHATS[:3])
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: asked.append((args, kwargs)) or table)
    chats, _ = load(data=None, datasets=[{"path": "someone/chats", "split": "train[:1%]", "name": "en"}])
    assert asked == [(("someone/chats",), {"split": "train[:1%]", "name": "en"})]
    assert texts(chats) == texts(load(CHATS[:3])[0])


@pytest.mark.parametrize(("size", "held"), [(0.25, 6), (5, 5), (None, 1)])
def test_held_out_chats_are_not_trained_on(load, size, held):
    chats, _ = load(val_set_size=size)
    assert len(texts(chats, "valid")) == held
    assert sorted(texts(chats) + texts(chats, "valid")) == sorted(texts(load()[0]))
    assert texts(load(val_set_size=size, seed=5)[0], "valid") == texts(chats, "valid")


def test_each_sample_knows_its_line_when_others_are_dropped_or_held_out(load):
    chats, _ = load([sharegpt("unanswered"), *(sharegpt("a", str(line)) for line in range(2, 9))], val_set_size=3)
    lines = [where.rpartition("line ")[2] for where in chats.records]
    assert [trained for _, trained in texts(chats)] == [f"{line}<|im_end|>" for line in lines]
    assert len(lines) == 4


def test_overlong_and_unanswered_chats_are_dropped_and_counted(load, said):
    records = [sharegpt("a", "b"), sharegpt("a", "x" * 200), sharegpt("a"), {"messages": []}]
    assert "assistant\n[[b<|im_end|>]]" in load(records)[0].preview()
    assert "kept 1 of 4 chats; dropped 1 longer than --sequence_len=96 and 2 with nothing to train on" in said.text


def test_many_overlong_chats_are_refused_with_the_length_that_keeps_them(load):
    records = [*CHATS[:4], sharegpt("a", "x" * 100), sharegpt("a", "x" * 200)]
    with pytest.raises(Refusal, match="6 chats, with 2 longer") as refusal:
        load(records)
    length = int(re.search(r"Keep them with --sequence_len=(\d+)", str(refusal.value))[1])
    assert [len(texts(load(records, tgt_len=n)[0])) for n in (length - 1, length)] == [5, 6]
    assert len(texts(load(records, allow_drops=True)[0])) == 4


def test_chats_are_packed_unless_that_is_turned_off(load):
    plans = [load(sample_packing=packing)[0].plan for packing in (None, True, False)]
    assert plans[0] == plans[1] != plans[2]


def test_a_stored_run_goes_on_unpacked_and_without_the_chats_that_it_dropped(job, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [*CHATS[:4], *[sharegpt("a", "x" * 200)] * 4])
    keys = {"base_model": job["base_model"], "data": data, "dataset": "chat", "chat_template": "chatml", "tgt_len": 96}
    lines = [f"{key}: {value}" for key, value in keys.items()]
    (tmp_path / "config.yaml").write_text("\n".join([*lines, "# Derived:", "# reader_version: 2"]))
    chats = load_data(resolve(train.parse_args([f"--config={tmp_path / 'config.yaml'}"]), workers=1))
    assert chats.plan == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "line 2 has no conversations or messages"),
        ({"messages": "a"}, "line 2: its messages are not a list"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "line 2, message 1 has the role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "line 2, message 1 has no value or content"),
        ({"messages": [{"role": "user", "content": 3}]}, "line 2, message 1: field 'content' holds 3"),
        ({"messages": ["a"]}, "line 2, message 1 is not an object"),
    ],
)
def test_a_malformed_chat_is_refused_with_its_line(load, record, message):
    with pytest.raises(Refusal, match=message):
        load([CHATS[0], record])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chat_template": None}, "no chat template. Add --chat_template=chatml"),
        ({"tgt_len": 8}, "24 longer than --sequence_len=8. Keep them with"),
        ({"val_set_size": 24}, "leaves none of 24"),
        ({"data": "gone.jsonl"}, "does not exist"),
    ],
)
def test_refusals(load, changes, message):
    with pytest.raises(Refusal, match=message):
        load(**changes)


@pytest.mark.parametrize("pack", [pack_tightly, pack_in_order])
@given(lengths=st.lists(st.integers(1, 20)))
def test_packing_places_each_sample_once_and_whole(pack, lengths):
    rows = pack(lengths, 20)
    assert sorted(sample for row in rows for sample in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[sample] for sample in row) <= 20 for row in rows)


def test_packing_fills_rows_as_far_as_its_order_allows():
    lengths = [11, 8, 7, 6, 5, 3]  # taking the longest that fits would need three rows
    assert [[lengths[sample] for sample in row] for row in pack_tightly(lengths, 20)] == [[11, 3, 6], [8, 5, 7]]
    assert pack_in_order(lengths, 20) == [[0, 1], [2, 3, 4], [5]]


@pytest.mark.parametrize("packing", [True, False])
def test_an_epoch_sees_every_chat_once_with_positions_from_zero(load, packing):
    chats, o = load(sample_packing=packing, batch_size=5)
    n, orders = chats.batches_per_epoch(o), []
    for epoch in range(2):
        seen = []
        for batch in (chats.train_batch(o, epoch * n + i) for i in range(n)):
            for inputs, targets, positions in zip(batch.inputs, batch.targets, *batch.layout, strict=True):
                starts = (positions == 0).nonzero()[1:, 0].tolist()
                for x, y in zip(inputs.tensor_split(starts), targets.tensor_split(starts), strict=True):
                    if (y != IGNORE).any():
                        assert x[0] == 1  # <|im_start|>
                        seen.append(chats.tokenizer.decode(y[y != IGNORE].tolist()))
        assert sorted(seen) == sorted(trained for _, trained in texts(chats))
        orders.append(seen)
    assert orders[0] != orders[1]


@needs_shared
def test_the_shared_chats_fill_their_rows(load):
    chats, o = load(data=SHARED / "corpora/chat/conversations.json", tgt_len=512)
    assert chats.lengths.sum() / (512 * len(chats.plan)) >= 0.95
    assert "% full" in chats.describe_epoch(o)
