"""Options that are refused. Each message names the cause and a remedy."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from .code import is_code
from .flags import ADAMS, COMMANDS, DATA, FEATURES, FLAGS, LAMBS, PER_EPOCH, REVISITS, SIZES, WARMUPS, names
from .kinds import Limited, count, multiplier, natural
from .yamlfile import shown

_Rule = tuple[Any, Iterable[str], str]  # when, which options are then refused, and why

_OF_ANY_MODEL = "model", "model_args", "tgt_len"
_XL_FLAGS = [name for name in (*names("Model", "Initialisation"), "eval_mem_len") if name not in _OF_ANY_MODEL]
_TRANSFORMERS_FLAGS = *SIZES, "max_positions", "not_tied", "init_std"  # these also configure a transformers type
OF_FILES = "valid_data", "dataset", "encoding", "text_field", "token_dtype"
_MOMENTS = "adam_beta1", "adam_beta2", "adam_epsilon"
_DEVICES = "cpu", "mps", "cuda", *(f"cuda:{index}" for index in range(128))  # torch would read cuda:256 as cuda:0

# An option -> those of which it needs one.
_BELONGS_TO: dict[str, tuple[str, ...]] = {
    "at_step": REVISITS,
    "table": ("compare", "sweep"),
    **dict.fromkeys(("plot_x", "plot_y", "plot_file"), ("plot", "sweep")),
    **dict.fromkeys(("tasks", "token_losses"), ("eval",)),
    "tasks_dir": ("tasks",),
    "div_val": ("adaptive", "cutoffs"),
    **dict.fromkeys(("static_loss_scale", "dynamic_loss_scale"), ("fp16",)),
}
_ONE_AT_MOST = {
    ("branch_from", *COMMANDS): "are separate commands",
    ("init_from", "load_state_fn"): "both give weights",
    WARMUPS: "each set the warm-up",
    ("min_lr_ratio", "eta_min"): "both set the last rate",
    ("mix", "valid_data"): "exclude each other, since each source has its own validation split",
    ("mix", "max_epoch_batches"): "exclude each other, since the sources have no epoch in common",
    ("load_in_8bit", "load_in_4bit"): "exclude each other",
    ("chat_template", "chat_template_jinja"): "both give the template",
}


def family(o: Namespace) -> str:
    """Where the model comes from: "xl", "file" (as gpt does), "transformers" (untrained) or "pretrained"."""
    if o.base_model:
        return "pretrained"
    if is_code(o.model) or o.model == "gpt":
        return "file"
    return "xl" if o.model == "xl" else "transformers"


def _given(o: Namespace, options: Iterable[str]) -> list[str]:
    return [f"--{name}" for name in options if getattr(o, name) != FLAGS[name].default]


def beyond_limits(o: Namespace, stored: dict[str, Any]) -> dict[str, str]:
    """Option -> its problem. A value that the `stored` run has already is exempt, so that every run still opens."""
    limits = {name: flag.kind for name, flag in FLAGS.items() if isinstance(flag.kind, Limited)}
    if o.generate is None:  # which streams its text, unlike the samples of training
        limits["max_new_tokens"] = Limited(natural, 100_000)
    if o.tokenizer == "bpe":
        limits["vocab_size"] = Limited(count, 10**7)
    changed = {name: getattr(o, name) for name in FLAGS if getattr(o, name) != stored.get(name)}
    problems = {}
    for name, limit in limits.items():
        if not limit.allows(changed.get(name)):
            problems[name] = f"--{name}={changed[name]}: expected {limit.described}"
    if changed.keys() & {"lr", "wd", "adam_beta1", "param_groups"} and not problems and _update_overflows(o):
        problems["lr"] = "an update would overflow float32: lower --lr, --wd, --adam_beta1 or those of --param_groups"
    return problems


def _update_overflows(o: Namespace) -> bool:
    """Optimizers multiply these settings, and torch refuses a product that float32 cannot hold."""
    peak = 1.0 if o.lr in (None, "auto") else o.lr
    bias_correction = 1 / (1 - (o.adam_beta1 or 0))
    groups: list[dict[str, Any]] = [*(o.param_groups or ()), {}]  # {} is for the parameters that match no group
    for group in groups:
        rate, decay = peak * group.get("lr_scale", 1), group.get("wd", o.wd)
        if max(rate, decay) > multiplier.most or rate * max(decay, bias_correction) > 1e38:
            return True
    return False


def misplaced(o: Namespace, inherited: dict[str, Any]) -> Iterator[str]:
    """Given options that belong to another kind of model or data, or to a feature that is off."""

    def in_force(name: str) -> Any:
        return getattr(o, name) or inherited.get(name)

    def settings_of(feature: str) -> list[str]:
        return [name for name in FLAGS if name.startswith(FEATURES[feature]) and not in_force(feature)]

    model = inherited.get("model", "xl") if o.model == "xl" else o.model
    kind = family(Namespace(model=model, base_model=in_force("base_model")))
    is_tuned, is_task, is_chat = kind == "pretrained", is_code(o.data), o.dataset == "chat"
    has_own_vocabulary = not is_tuned and in_force("tokenizer") in (None, "byte", "word", "bpe")
    of_xl = [name for name in _XL_FLAGS if getattr(o, name) != 0]  # any model can do without memory or dropout
    of_base = "model", "model_args", *of_xl, "tokenizer", "eos_token", "vocab_size"
    of_tuning = [name for name in names("Fine-tuning", "Chats") if getattr(o, name) is not False]
    data = [name for name in DATA if getattr(o, name)]
    use_model_args = f"--model={model} does not read that; move it from the flags or the config to --model_args"
    rules: list[_Rule] = [
        (kind == "xl", ["model_args", "max_positions"], "that is for another --model. Transformer-XL takes flags"),
        (kind == "file", [name for name in of_xl if name not in SIZES], use_model_args),  # see model/user.py
        (kind == "transformers", [name for name in of_xl if name not in _TRANSFORMERS_FLAGS], use_model_args),
        (is_tuned, of_base, "--base_model brings its own shape and tokenizer; leave that out"),
        (is_tuned, settings_of("adapter"), "there is no adapter; add --adapter=lora"),
        (is_tuned, settings_of("relora_steps"), "that is for ReLoRA; add --relora_steps"),
        (not is_tuned, of_tuning, "that is for fine-tuning; add --base_model"),
        (is_chat and not is_tuned, ["dataset"], "chats are for fine-tuning; add --base_model"),
        (is_chat and not data, ["dataset"], "name the chats with --data"),
        (has_own_vocabulary, ["eos_token"], "that is for a tokenizer.json; name one with --tokenizer"),
        (is_task, OF_FILES, "that is for files, and --data is a task; leave it out"),
        (is_task, ["epochs", "max_epoch_batches", *PER_EPOCH], "a task has no epochs; count steps instead"),
        (not is_task, ["data_args"], "that is for a task; give --data=FILE.py:NAME, or --data_args=none"),
    ]
    for applies, options, why in rules:
        if applies and (given := _given(o, options)):
            yield f"{', '.join(given)}: {why}"
    for alternatives in (data, *PER_EPOCH.items()):  # resolving fills one of them from another
        if len(given := _given(o, alternatives)) > 1:
            yield f"{' and '.join(given)} set the same thing: give one of them"


def without_effect(o: Namespace) -> dict[str, str]:
    """Each option that the others leave idle -> why. It is refused only where a user chooses it."""
    has_tokenizer_json = o.base_model or not re.fullmatch(r"byte|word|bpe|.*\.model", o.tokenizer)
    has_no_mom = o.optim in (*LAMBS, *ADAMS, "adagrad")
    task_would_learn_tokens = is_code(o.data) and o.tokenizer in ("word", "bpe")
    shaping = [name for name in (*WARMUPS, "min_lr_ratio", "eta_min") if getattr(o, name)]
    rules: list[_Rule] = [
        (o.optim in ("sgd", "adagrad"), _MOMENTS, f"{o.optim} has no Adam moments"),
        (o.mom and has_no_mom, ["mom"], f"that is the momentum of sgd and muon, and not of {o.optim}"),
        (is_code(o.optim), ["mom", *_MOMENTS], "your own optimizer takes its settings from --optim_args"),
        (not is_code(o.optim), ["optim_args"], f"that is for an optimizer of your own, and {o.optim} takes flags"),
        (o.optim not in LAMBS, ["lamb_floor"], "that has no effect without LAMB"),
        (o.optim != "muon", ["muon_matrices"], "that has no effect without Muon"),
        (is_code(o.scheduler), shaping, "your own --scheduler is the whole schedule, warm-up included"),
        (o.scheduler != "wsd", ["decay_fraction"], "that has no effect without --scheduler=wsd"),
        (is_code(o.data), ["shuffle"], "a task gives its batches in its own order"),
        (o.shuffle == 1 and o.mem_len, ["shuffle"], "1 would empty the memory at every step, so it needs --mem_len=0"),
        (task_would_learn_tokens, ["tokenizer", "bpe"], "a task gives ids, and no text to learn a vocabulary from"),
        (not has_tokenizer_json, ["parse_special_tokens"], "that has no effect without a tokenizer.json"),
        (not o.loss_watchdog_threshold, ["loss_watchdog_patience"], "that needs --loss_watchdog_threshold"),
        (not o.wandb_project, names("Weights & Biases"), "that has no effect without --wandb_project"),
        (not o.portable, ["portable_version"], "that has no effect without --portable"),
        (o.device == "mps" and o.bf16 is True, ["bf16"], "mixed precision on MPS is --fp16"),
        (o.device == "mps", ["load_in_8bit"], "MPS has no 8-bit layers"),
        (o.base_model, ["compile"], "a pretrained model is not compiled"),
        (o.base_model and os.path.isdir(o.base_model), ["model_revision"], "a folder has no revisions"),
        (o.base_model and not o.datasets, ["val_set_size", "eot_tokens"], "that needs --dataset=chat"),
        (o.datasets and o.shuffle and not o.mix, ["shuffle"], "chats are always shuffled"),
    ]
    return {name: why for applies, options, why in rules if applies for name in options}


def conflicts(o: Namespace) -> Iterator[str]:
    """The problems with resolved options."""
    for name, owners in _BELONGS_TO.items():
        if _given(o, [name]) and not any(getattr(o, owner) for owner in owners):
            yield f"--{name} belongs to --{' or --'.join(owners)}: add that, or give {FLAGS[name].unset}"
    for options, why in _ONE_AT_MOST.items():
        if len(given := _given(o, options)) > 1:
            yield f"{' and '.join(given)} {why}: give one of them"
    yield from _model_conflicts(o)
    yield from _run_conflicts(o)
    if any(getattr(o, name) for name in ("base_model", "merge_lora", "mix", "portable", *REVISITS)):
        from . import features

        yield from features.conflicts(o)


def _model_conflicts(o: Namespace) -> Iterator[str]:
    cutoffs = o.cutoffs or []
    has_memory = o.eval_mem_len and (o.eval or o.mem_len)
    if o.same_length and not has_memory:
        yield "--same_length needs memory: set --mem_len (and --eval_mem_len) above 0, or leave it out"
    if o.attn_type == 2 and (o.mem_len or o.eval_mem_len):
        yield "--attn_type=absolute has no memory: set --mem_len=0, or use --attn_type=relative"
    if o.attn_type == 4 and o.d_head and o.d_head % 2:
        yield f"--attn_type=rotary rotates pairs of channels: make --d_head even, not {o.d_head}"
    if o.attn_type == 4 and o.clamp_len > 0:
        yield "--attn_type=rotary cannot be clamped: leave out --clamp_len"
    if 0 < (o.mem_len or 0) < o.token_shift:
        yield "--token_shift reads from memory: raise --mem_len to at least that"
    if cutoffs != sorted(set(cutoffs)):
        yield f"--cutoffs={shown(cutoffs)} must rise: sort them, and drop repeats"
    if cutoffs and o.vocab_size and max(cutoffs) >= o.vocab_size:
        yield f"--cutoffs reach beyond the vocabulary of {o.vocab_size}: lower {max(cutoffs)}, or give only --adaptive"
    if o.d_embed and o.div_val ** len(cutoffs) > o.d_embed:
        yield f"--div_val={o.div_val} leaves the last cluster no width: lower it, or raise --d_embed"


def _run_conflicts(o: Namespace) -> Iterator[str]:
    tuned_memory = o.mem_len if "auto" in (o.batch_size, o.micro_batch_size) else 0
    tuned_eval_memory = o.eval_mem_len if o.eval_batch_size == "auto" else 0
    watches_plateaus = o.reduce_lr_on_plateau or o.increase_batch_on_plateau or o.early_stop
    if o.resume and not o.logdir:
        yield "--resume needs --logdir: name the run's folder"
    if o.token_losses and not o.token_losses.endswith((".npy", ".jsonl")):
        yield "--token_losses needs a name that ends in .npy or .jsonl"
    if o.fp16 and o.bf16 is True:
        yield "--fp16 and --bf16 exclude each other: give one of them"
    if o.device and o.device not in _DEVICES:
        yield f"--device={shown(o.device)}: expected cpu, mps, cuda or cuda:N, with N from 0 to 127"
    if o.lr != "auto" and o.eta_min > o.lr:
        yield f"--eta_min={o.eta_min} is above --lr={o.lr}: lower it, or give --min_lr_ratio in its place"
    if max(tuned_memory or 0, tuned_eval_memory or 0) > 100_000:  # tuning fills it one segment at a time
        yield "an auto batch size is measured with a full memory, of 100,000 positions at most: give a number instead"
    if watches_plateaus and not o.eval_interval:
        yield "plateaus are found by evaluations: set --eval_interval above 0"
