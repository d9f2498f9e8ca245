"""axolotl's keys: those that take effect, those that are accepted, and those that are refused."""

import re
from argparse import Namespace
from contextlib import nullcontext

import pytest
import torch
import yaml
from helpers import ROOT, SHARED, assert_same_run, needs_shared, options, records, saved_steps, summary
from tiny_base import BRACKETS, PAIRS, make_base, write_jsonl

import train
from utils.build import base_tokenizer
from utils.config import spellings
from utils.config.resolve import resolve
from utils.errors import Refusal
from utils.run import device

JOBS = SHARED / "examples/axolotl"


@pytest.fixture
def parsed(tmp_path):
    def parsed(text, *flags):
        (tmp_path / "job.yaml").write_text(f"base_model: someone/model\n{text}")
        return resolve(train.parse_args([f"--config={tmp_path / 'job.yaml'}", *flags]), workers=1)

    return parsed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("adapter: lora\nlora_target_linear: true\nlora_target_modules: [q_proj]", {"lora_target_modules": None}),
        (
            "adapter: lora\nlora_target_linear: false\nlora_target_modules: [q_proj]",
            {"lora_target_modules": ["q_proj"]},
        ),
        ("adapter: lora\nlora_target_modules: a.[\\d]+.(b|c)", {"lora_target_modules": ["a.[\\d]+.(b|c)"]}),
        ("warmup_steps: 0.1", {"warmup_ratio": 0.1, "warmup_steps": None}),
        ("fp16: false\nfloat16: true", {"fp16": True}),
        (
            "optimizer: paged_adamw_8bit\nlr_scheduler: constant_with_warmup",
            {"optim": "adamw_8bit", "scheduler": "constant"},
        ),
        (
            "gradient_checkpointing: offload\neval_strategy: epoch",
            {"gradient_checkpointing": True, "evals_per_epoch": 1},
        ),
        ("tokens: ['[a], b']\nearly_stopping_patience: 3", {"add_tokens": ["[a], b"], "early_stop": 3}),
        ("model_config: {output_router_logits: true}", {"model_config": {"output_router_logits": True}}),
        ("datasets: [{path: a.json, type: alpaca}]", {"chat_template": "alpaca"}),
        (
            "chat_template: jinja\nchat_template_jinja: '{{ a }}'",
            {"chat_template": None, "chat_template_jinja": "{{ a }}"},
        ),
    ],
)
def test_a_key_takes_effect(parsed, text, expected):
    o = parsed(text)
    assert {name: getattr(o, name) for name in expected} == expected


def test_a_refused_key_is_accepted_when_it_is_off(parsed, said):
    assert parsed("fsdp: []\ngroup_by_length: false\nplugins: []") == parsed("")
    assert said.messages == []


def test_a_flag_replaces_a_key_that_sets_the_same(parsed):
    o = parsed("warmup_ratio: 0.1\nevals_per_epoch: 2", "--warmup_steps=3", "--eval_interval=0")
    assert (o.warmup_ratio, o.warmup_steps, o.evals_per_epoch, o.eval_interval) == (None, 3, None, 0)
    with pytest.raises(Refusal, match="--saves_per_epoch and --save_interval"):
        parsed("saves_per_epoch: 1\nsave_steps: 5")


def test_an_empty_adapter_turns_lora_off_unless_a_flag_turns_it_on(parsed, said):
    assert parsed("adapter:\nlora_r: 4").lora_r is None and "no effect: lora_r" in said.text
    assert parsed("adapter:\nlora_r: 4", "--adapter=lora").lora_r == 4
    with pytest.raises(Refusal, match="there is no adapter"):
        parsed("lora_r: 4")


@pytest.mark.parametrize(
    ("name", "kind", "fits"),
    [("llama3", "llama", True), ("qwen_25", "qwen2", True), ("gemma3", "llama", False), ("llama4", "llama", False)],
)
def test_only_a_base_of_its_family_stands_in_for_a_template_that_we_lack(parsed, tmp_path, name, kind, fits):
    def template(*flags):
        return base_tokenizer(parsed(f"chat_template: {name}", base, *flags), None).about["template"]

    base = f"--base_model={make_base(tmp_path / 'base', kind, template=BRACKETS)}"
    with nullcontext() if fits else pytest.raises(Refusal, match=f"named {name} here, and a base of type {kind}"):
        assert template() == BRACKETS
    assert template("--chat_template=tokenizer_default") == BRACKETS


def test_a_mistyped_template_has_no_stand_in(parsed):
    with pytest.raises(Refusal, match="expected one of tokenizer_default, chatml"):
        parsed("chat_template: chatlm")


def test_keys_without_effect_share_one_notice(parsed, said):
    plugins = "plugins: [axolotl.integrations.liger.LigerPlugin]"
    assert vars(parsed(f"liger_rope: true\nxformers_attention: true\nstrict: false\n{plugins}")) == vars(parsed(""))
    (notice,) = said.messages
    assert "LigerPlugin, liger_rope, xformers_attention, strict" in notice


def test_the_rest_are_refused_together_each_with_its_reason(parsed):
    with pytest.raises(Refusal) as refusal:
        parsed("fsdp_version: 2\ndeepspeed: a.json\nrl: dpo\nqat: {a: b}\nplugins: [a.KDPlugin]\nliger: 1")
    reasons = (
        "--fsdp_version, --deepspeed: sharding",
        "--rl: preference",
        "--qat: this quantisation",
        "KDPlugin is not",
    )
    assert all(part in str(refusal.value) for part in ("5 problems", "unknown key 'liger'", *reasons))


@pytest.mark.parametrize(
    ("kind", "has_bf16", "expected"),
    [("cpu", True, (False, False)), ("cuda", True, (True, False)), ("cuda", False, (False, True))],
)
def test_bf16_auto_follows_the_device(monkeypatch, kind, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    o = options(bf16="auto")
    o = Namespace(**vars(o) | device.settings(o, torch.device(kind)))
    assert (o.bf16, o.fp16) == expected


def test_the_warm_up_saves_and_evaluations_follow_the_run_and_the_epoch(run, tmp_path):
    settings = {"warmup_steps": None, "warmup_ratio": 0.25, "saves_per_epoch": 2, "evals_per_epoch": 3, "keep": 0}
    run.resumes_exactly([8], max_steps=16, scheduler="constant", lr=0.004, **settings)  # an epoch is 14 steps
    assert [record["lr"] for record in records(tmp_path / "straight")][:5] == [0.001, 0.002, 0.003, 0.004, 0.004]
    assert [record["step"] for record in records(tmp_path / "straight", "valid")] == [5, 10, 15, 16]
    assert {7, 14} <= set(saved_steps(tmp_path / "straight")) <= {5, 7, 10, 14, 15, 16}  # or the best so far


def test_the_watchdog_stops_at_the_same_step_however_the_run_is_interrupted(run, tmp_path):
    settings = {"loss_watchdog_threshold": 1, "loss_watchdog_patience": 4, "resume": True}
    settings |= {"max_steps": 6, "max_new_tokens": 0}
    assert "--loss_watchdog_threshold=none" in run("a", code=1, **settings).err
    run("b", stop_at_step=2, **settings)
    for _ in range(2):  # a resume stops there again
        run("b", code=1, **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert (summary(tmp_path / "b")["step"], summary(tmp_path / "b")["status"]) == (4, "loss_too_high")

    run.command("--resume", "--logdir=b", "--loss_watchdog_threshold=none")
    assert summary(tmp_path / "b")["status"] == "finished"


@needs_shared
def test_the_manual_counts_the_example_jobs_that_pass_and_the_rest_need_what_is_not_offered():
    reasons = *spellings.REFUSED, "not offered; use adamw_8bit", "Plugin is not offered; leave it out"
    jobs, passed = sorted(JOBS.iterdir()), 0
    for job in jobs:
        try:
            resolve(train.parse_args([f"--config={job}"]), workers=1)
            passed += 1
        except Refusal as refusal:
            problems = re.sub(r"^\d+ problems with the options:\n", "", str(refusal)).splitlines()
            assert all(problem.endswith(reasons) for problem in problems), f"{job.name}: {refusal}"
    assert passed >= 30 and f"{passed} of the {len(jobs)} " in (ROOT / "docs/finetuning.md").read_text()


@needs_shared
def test_an_example_job_trains_resumes_exactly_and_exports(run, tmp_path):
    job = yaml.safe_load((JOBS / "llama-3--lora-1b.yml").read_text())
    data = [{"instruction": question, "input": "", "output": answer} for question, answer in PAIRS]
    job["datasets"][0]["path"] = str(write_jsonl(tmp_path / "data.jsonl", data * 2))
    job["base_model"] = str(make_base(tmp_path / "base", template=BRACKETS, max_position_embeddings=8192))
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    small = {"config": "job.yaml", "sequence_len": 160, "max_steps": 2, "max_new_tokens": 0, "threads": 1}
    run.resumes_exactly([1], base=small)
    assert "logits are within" in run.command("--init_from=broken", "--export=out").out
