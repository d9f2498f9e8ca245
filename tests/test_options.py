import shlex

import pytest
import torch
from helpers import ROOT, assert_same_run, launch_options, options, records, saved

import train
from utils.config import kinds, spellings, yamlfile, yamlreader
from utils.config.flags import FLAGS
from utils.config.options import recorded
from utils.config.parse import read_flags
from utils.config.resolve import fit_vocabulary, resolve
from utils.run import device


def parse(line, workers=1):
    return resolve(train.parse_args(shlex.split(line)), workers)


def test_spellings_of_values_and_flags():
    o = parse("--max-tokens=1.8e9 --cutoffs 10,20 --fp16 --no-fp16 --pre_lnorm=yes --clamp_len -1 --lr 1e-3")
    assert (o.max_tokens, o.max_steps, o.cutoffs) == (1_800_000_000, None, [10, 20])
    assert (o.fp16, o.pre_lnorm, o.clamp_len, o.lr) == (False, True, -1, 1e-3)
    assert train.parse_args(["--generate", "--a-b c"]).generate == "--a-b c"


def test_flags_override_the_config_and_a_budget_replaces_a_budget(tmp_path):
    (tmp_path / "a.yaml").write_bytes(
        "\ufefflr: 1e-3\r\nn-layer: 5\r\nwd: null\r\nmax_steps: 9\r\nbf16: yes\r\ndata: no\r\n".encode()
    )
    o = parse(f"--config={tmp_path}/a.yaml --n_layer=2 --epochs=3 --fp16")
    assert (o.lr, o.n_layer, o.wd, o.max_steps, o.epochs, o.bf16, o.data) == (1e-3, 2, 0, None, 3, False, "no")


@pytest.mark.parametrize("text", ["null", "1e-3", "a: b # c\nlr: 5", "~", "日本\u2028語\x85x"])
def test_text_stays_text_in_config_yaml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(yamlfile.dump({"text_field": text}, {"data": text}, 3), encoding="utf-8")
    assert yamlreader.read_config(str(tmp_path / "a.yaml")) == {"text_field": text}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nwd: 0\nlr: 2", "duplicate key 'lr' on line 3"),
        ("n_layer: 1\nn-layer: 2", "duplicate key"),
        ("max_step: 1\nmax_steps: 2", "given twice"),
        ("dropuot: 0.1", "unknown key 'dropuot'.*did you mean --dropout"),
        ("lr: 1\n\twd: 0", "line 2"),
        ("- lr", "holds no options"),
        ("", "holds no options"),
        ("# lr: 1\nwd: null", "holds no options"),
        ("n_layer: 1\nlr:", "`lr` is empty"),
        ("n_layer: 1\ndata: ''", "`data` is empty"),
        ("base_model: a/b\ninit_from:", "`init_from` is empty"),
        ("base_model:\nlr: 1", "`base_model` is empty"),
        ("lr: !!python/object/apply:os.getcwd []", "plain values"),
        ("lr: &a [*a]", "too large"),
    ],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        parse(f"--config={tmp_path}/a.yaml")


def test_other_trainers_values_of_our_flags_are_translated():
    for (name, *values), means in spellings.MEANS.items():
        for value in values:
            args = train.parse_args([f"--{name}={value.replace('_1', '-1')}"])
            assert vars(args).items() >= means.items()


@pytest.mark.parametrize(("word", "number"), [("relative", 0), ("absolute", 2), ("rotary", 4)])
def test_attn_type_takes_words_and_stores_numbers(word, number):
    assert parse(f"--attn_type={word}") == parse(f"--attn_type={number}")
    assert recorded(train.parse_args([f"--attn_type={word}"]))["attn_type"] == number


def test_all_problems_are_reported_at_once():
    with pytest.raises(ValueError) as refusal:
        parse("--dropuot=0.1 --n_layer=two --fp16 --bf16 --ext_len=4")
    for part in ("4 problems", "did you mean --dropout", "--n_layer=two", "--bf16", "--ext_len"):
        assert part in str(refusal.value)


def test_a_refused_run_makes_no_folder(run, tmp_path):
    assert "missing" in run.command("--data=missing", code=2).err
    assert "cannot fit in memory" in run("a/b", code=2, d_model=1_000_000).err
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--n_lay=2", "unknown flag"),
        ("my.txt", "follows no flag"),
        ("--lr", "expected one argument"),
        ("--data=a --data b", "more than once.*--mix"),
        ("--skip-steps=1 --skip_steps=2", "more than once"),
        ("--logdir ''", "--logdir is empty"),
        ("--output_dir=' '", "--output_dir is empty"),
        ("--lr=nan", "--lr=nan"),
        ("--max_steps=1.5", "whole number"),
        ("--dropout=1", "not including"),
        ("--same_length --mem_len=0", "needs memory"),
        ("--attn_type=2 --mem_len=4", "--attn_type=absolute has no memory"),
        ("--attn_type=1", "not offered"),
        ("--attn_type=learnt", "expected relative, absolute or rotary"),
        ("--sample_softmax=100", "sampled softmax"),
        ("--cutoffs=20,10", "must rise"),
        ("--cutoffs=50 --vocab_size=50", "beyond the vocabulary"),
        ("--div_val=2", "--adaptive"),
        ("--static_loss_scale=8", "belongs to --fp16.*--static_loss_scale=none"),
        ("--resume", "needs --logdir"),
        ("--eval --prepare", "separate commands"),
        ("--bpe --tokenizer=word", "disagree"),
        ("--top_p=2", "1 at most"),
        ("--warmup_steps=0 --warmup_ratio=0.1", "give one of them"),
        ("--encoding=klingon", "unknown"),
        ("--config=nothing", "No such file"),
        ("--early_stop --eval_interval=0", "--eval_interval"),
        ("--batch_size=8 --micro_batch_size=2 --gradient_accumulation_steps=3", "is not"),
        ("--batch_size=8 --micro_batch_size=9", "exceeds"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(ValueError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("line", "workers", "expected"),
    [
        ("", 3, (16, 6, 1)),
        ("--batch_size=12 --micro_batch_size=2", 2, (12, 2, 3)),
        ("--batch_size=12 --gradient_accumulation_steps=3", 2, (12, 2, 3)),
        ("--micro_batch_size=2 --gradient_accumulation_steps=3", 2, (12, 2, 3)),
        ("--batch_size=7 --micro_batch_size=2 --gradient_accumulation_steps=auto", 3, (7, 2, 2)),
    ],
)
def test_what_is_left_out_of_the_batch_is_derived(line, workers, expected):
    o = parse(line, workers)
    assert (o.batch_size, o.micro_batch_size, o.gradient_accumulation_steps) == expected


@pytest.mark.parametrize(("size", "expected"), [(267_735, [20_000, 40_000, 200_000]), (16_000, [2000, 8000]), (2, [1])])
def test_default_cutoffs_fit_the_vocabulary(size, expected):
    fit_vocabulary(o := options(adaptive=True), size)
    assert o.cutoffs == expected


def test_every_empty_flag_is_refused_but_the_prompt():
    problems = []
    assert read_flags([f"--{name}=" for name in FLAGS], problems) == {"generate": ""}
    assert len(problems) == len(FLAGS) - 1 and all("empty" in problem for problem in problems)


def test_an_empty_path_from_python_is_refused():
    with pytest.raises(ValueError, match="--data=: expected a path"):
        options(data="")


def test_a_flag_fills_an_empty_key_and_none_unsets_a_text(tmp_path):
    (tmp_path / "a.yaml").write_text("data:\nwandb_project: p\ntext_field: none")
    o = parse(f"--config={tmp_path}/a.yaml --data=a --wandb_project=none")
    assert (o.data, o.wandb_project, o.text_field) == ("a", None, "none")


def test_a_tilde_names_a_home_or_is_refused(tmp_path, monkeypatch):
    for name in (name for name, flag in FLAGS.items() if flag.kind is kinds.path):
        with pytest.raises(ValueError, match=f"--{name}=~out/r: expected ~/"):
            train.parse_args([f"--{name}=~out/r"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert launch_options("--logdir=~/r").logdir == str(tmp_path / "r")
    assert launch_options("--logdir=./~out/r").logdir == "./~out/r"


def test_a_resume_starts_a_run_only_if_it_describes_one(run, tmp_path):
    typo = "--resume", "--logdir=out/typo", "--max_steps=2", "--model=gpt.py:GPT"
    assert "holds no run to resume" in run.command(*typo, code=2).err
    assert not (tmp_path / "out").exists()
    assert "so the run starts" in run("out/a", resume=True, max_steps=1).out


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--optim=sgd --adam_beta1=0", "adam_beta1"),
        ("--optim=lamb --mom=0.9", "mom"),
        ("--config=laptop --optim=adagrad --mom=0.5", "mom"),
        ("--config=mine.yaml --optim=adamw", "mom"),
        ("--scheduler=cosine --decay_fraction=0.5", "decay_fraction"),
        ("--loss_watchdog_patience=5", "loss_watchdog_patience"),
        ("--wandb_entity=team", "wandb_entity"),
        ("--portable_version=1", "portable_version"),
        ("--parse_special_tokens", "parse_special_tokens"),
        ("--shuffle=1", "shuffle"),
        ("--base_model=base --model_revision=v2", "model_revision"),
        ("--device=mps --bf16", "bf16"),
    ],
)
def test_an_option_without_effect_is_refused_and_the_remedy_works(line, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    (tmp_path / "mine.yaml").write_text("optim: sgd\nmom: 0.9")
    (tmp_path / "base").mkdir()
    monkeypatch.setattr(train.build, "pin_downloads", lambda *_: None)
    with pytest.raises(ValueError, match=f"^--{name}: ") as refusal:
        launch_options(*line.split())
    launch_options(*line.split(), str(refusal.value).split()[-1])


def test_a_flag_may_leave_a_presets_options_idle():
    assert launch_options("--config=laptop", "--optim=adagrad").optim == "adagrad"


def test_a_stored_run_keeps_its_options_without_effect_and_refuses_what_it_cannot_take(run, tmp_path):
    idle = {"mom": 0.9, "skip_steps": 50, "max_steps": 3}
    unchecked = "import utils.run.start as s; s.refuse_idle = train.run.options.refuse_idle = lambda *_: None"
    run("a", stop_at_step=1, edit=unchecked, **idle)
    for flag, message in {
        "--mom=0.5": "--mom: ",
        "--mix={books: 1}": "--mix cannot replace",
        "--attn_type=4": r"--attn_type cannot change \(relative → rotary\)",
    }.items():
        with pytest.raises(ValueError, match=message):
            launch_options("--resume", f"--logdir={tmp_path}/a", flag)
    run("a", resume=True, **idle)
    run.command("--config=a/config.yaml", "--logdir=again")
    assert_same_run(tmp_path / "a", tmp_path / "again")
    run.command("--branch_from=a", "--at_step=2", "--logdir=branch")


def test_what_lies_beyond_the_end_is_refused_but_a_trial_may_end_in_its_warm_up(run):
    refusal = run("a", max_steps=None, epochs=0.2, skip_steps=4, code=2).err
    assert "--warmup_steps: the run would end" in refusal and "names step 4, and the run has 3" in refusal
    assert "ends within its warm-up of 4 steps" in run("a", max_steps=1).out


def test_our_own_options_are_read_without_the_tables_for_other_trainers_and_fine_tuning(run):
    edit = """
import sys
train.options_setup = lambda *_: sys.exit(str(list(sys.modules)))
before(train, "options_setup", lambda *_: train.run.resolve_options(g.args, train.run.Origin()))
"""
    loaded = run.command("--config=sprint", "--lr=1e-3", "--logdir=a", edit=edit, code=1).err
    assert "utils.config.given" in loaded
    assert not [name for name in ("spellings", "usage", "structures", "features") if f"utils.config.{name}" in loaded]


def test_warnings_go_to_standard_error_and_the_log_has_both(run, tmp_path):
    done = run("a", max_steps=1, edit="in_step(1, lambda: g.logger.warning('mind this'))")
    assert done.err == "warning: mind this\n" and "mind this" not in done.stdout and "fingerprint" in done.stdout
    log = (tmp_path / "a/train.log").read_text()
    assert "warning: mind this" in log and "fingerprint" in log


def test_mps_gets_fp16_and_no_tf32():
    decided = device.settings(options(bf16=True, tf32=True), torch.device("mps"))
    assert (decided["fp16"], decided["bf16"], decided["tf32"]) == (True, False, False)


def test_a_command_for_the_original_runs(run, tmp_path):
    line = (
        f"--cuda --data {ROOT / 'data'} --dataset wt103 --adaptive --n_layer 1 --d_model 16 --n_head 2 --d_head 8 "
        "--d_inner 32 --optim adam --lr 0.00025 --warmup_step 0 --max_step 6 --tgt_len 8 --mem_len 8 --ext_len 0 "
        "--eval_tgt_len 8 --batch_size 4 --batch_chunk 2 --multi_gpu --gpu0_bsz 4 --work_dir a --init uniform "
        "--init_range 0.5 --scheduler dev_perf --patience 0 --decay_rate 0.1 --lr_min 1e-5 --eval-interval 1 "
        "--max_new_tokens 0 --no_check_model"
    ).split()
    edit = "real = evaluation.evaluate; evaluation.evaluate = lambda split: real(split) | {'loss': 1.0}"
    assert "torchrun" in run.command(*line, "--stop_at_step=3", edit=edit).out
    run.command(*line, "--restart", edit=edit)
    assert [r["lr"] for r in records(tmp_path / "a")] == pytest.approx([2.5e-4, 2.5e-4, 2.5e-5, 1e-5, 1e-5, 1e-5])
    assert 0.45 < saved(tmp_path / "a")["model"]["layers.0.ff.up.weight"].abs().max() < 0.51
