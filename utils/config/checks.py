"""Options that cannot go together. Each message names the cause and a remedy."""

import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from .code import is_code
from .flags import COMMANDS, DATA, FEATURES, FLAGS, LAMBS, PER_EPOCH, REVISITS, SIZES, WARMUPS, names
from .limits import MAX_CUDA_INDEX, MAX_TUNED_MEMORY
from .yamlfile import shown

_OF_ANY_MODEL = "model", "model_args", "tgt_len"
_XL_FLAGS = [name for name in (*names("Model", "Initialisation"), "eval_mem_len") if name not in _OF_ANY_MODEL]
# The flags of Transformer-XL that also configure a transformers model type.
_TRANSFORMERS_FLAGS = *SIZES, "max_positions", "not_tied", "init_std"
_OF_FILES = "valid_data", "dataset", "encoding", "text_field", "token_dtype"
_DEVICES = "cpu", "mps", "cuda", *(f"cuda:{index}" for index in range(MAX_CUDA_INDEX + 1))


def _is_encoding(name: str) -> bool:
    try:
        "".encode(name)  # unlike codecs.lookup(), this refuses codecs that are not for text
    except (LookupError, UnicodeError):
        return False
    return True


def family(o: Namespace) -> str:
    """Where the model comes from: "xl", "file" (as gpt does), "transformers" (untrained) or "pretrained"."""
    if o.base_model:
        return "pretrained"
    if is_code(o.model) or o.model == "gpt":
        return "file"
    return "xl" if o.model == "xl" else "transformers"


def misplaced(o: Namespace, inherited: dict[str, Any]) -> list[str]:
    """Given options that belong to another kind of model, or to a feature that is off."""
    problems = []

    def refuse_if_given(options: Iterable[str], reason: str) -> None:
        if given := [f"--{name}" for name in options if getattr(o, name) != FLAGS[name].default]:
            problems.append(f"{', '.join(given)}: {reason}")

    def is_on(name: str) -> bool:
        return bool(getattr(o, name) or inherited.get(name))

    model = inherited.get("model", "xl") if o.model == "xl" else o.model
    kind = family(Namespace(model=model, base_model=is_on("base_model")))
    of_xl = [name for name in _XL_FLAGS if getattr(o, name) != 0]  # any model can do without memory or dropout
    use_model_args = f"--model={model} does not read that; give its settings in --model_args"
    if o.config:
        use_model_args += f", and leave these out of the flags and of --config={o.config}"

    if kind == "xl":
        refuse_if_given(["model_args", "max_positions"], "that is for another --model. Transformer-XL takes flags")
    elif kind == "file":
        refuse_if_given([name for name in of_xl if name not in SIZES], use_model_args)  # see model/user.py
    elif kind == "transformers":
        refuse_if_given([name for name in of_xl if name not in _TRANSFORMERS_FLAGS], use_model_args)

    if kind == "pretrained":
        from_base = "model", "model_args", *of_xl, "tokenizer", "eos_token", "vocab_size"
        refuse_if_given(from_base, "--base_model brings its own shape and tokenizer; leave that out")
        if not is_on("adapter"):
            refuse_if_given(_settings_of("adapter"), "there is no adapter; add --adapter=lora")
        if not is_on("relora_steps"):
            refuse_if_given(_settings_of("relora_steps"), "that is for ReLoRA; add --relora_steps")
    else:
        not_off = [name for name in names("Fine-tuning", "Chats") if getattr(o, name) is not False]
        refuse_if_given(not_off, "that is for fine-tuning; add --base_model")
        if (o.tokenizer or inherited.get("tokenizer")) in (None, "byte", "word", "bpe"):
            refuse_if_given(["eos_token"], "that is for a tokenizer.json; name one with --tokenizer")
        if o.dataset == "chat":
            problems.append("--dataset=chat: chats are for fine-tuning; add --base_model")

    if is_code(o.data):
        refuse_if_given(_OF_FILES, "that is for files, and --data is a task; leave it out")
        refuse_if_given(("epochs", "max_epoch_batches", *PER_EPOCH), "a task has no epochs; count steps instead")
    else:
        refuse_if_given(["data_args"], "that is for a task; give --data=FILE.py:NAME, or --data_args=none")
    data = [f"--{name}" for name in DATA if getattr(o, name)]
    if len(data) > 1:
        problems.append(f"{' and '.join(data)}: each names the data; give one of them")
    if o.dataset == "chat" and not data:
        problems.append("--dataset=chat: name the chats with --data")
    for per_epoch, interval in PER_EPOCH.items():
        if getattr(o, interval) != FLAGS[interval].default:
            refuse_if_given([per_epoch], f"that sets --{interval}; give one of them")
    return problems


def _settings_of(feature: str) -> list[str]:
    return [name for name in FLAGS if name.startswith(FEATURES[feature])]


def without_effect(o: Namespace) -> dict[str, str]:
    """Each option that the others leave idle -> why. It is refused only where a user chooses it."""
    idle: dict[str, str] = {}
    if o.optim in ("sgd", "adagrad"):
        idle |= dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), f"{o.optim} has no Adam moments")
    if o.mom and o.optim in ("lamb", "fused_lamb", "adam", "adamw", "adamw_8bit", "adagrad"):
        idle["mom"] = f"that is the momentum of sgd and muon, and not of {o.optim}"
    if is_code(o.optim):
        settings = "mom", "adam_beta1", "adam_beta2", "adam_epsilon"
        idle |= dict.fromkeys(settings, "your own optimizer takes its settings from --optim_args")
    else:
        idle["optim_args"] = f"that is for an optimizer of your own, and {o.optim} takes flags"
    if o.optim not in LAMBS:
        idle["lamb_floor"] = "that has no effect without LAMB"
    if o.optim != "muon":
        idle["muon_matrices"] = "that has no effect without Muon"
    if is_code(o.scheduler):
        shaping = [name for name in (*WARMUPS, "min_lr_ratio", "eta_min") if getattr(o, name)]
        idle |= dict.fromkeys(shaping, "your own --scheduler is the whole schedule, warm-up included")
    if is_code(o.data):
        idle["shuffle"] = "a task gives its batches in its own order"
    if is_code(o.data) and o.tokenizer in ("word", "bpe"):
        idle |= dict.fromkeys(("tokenizer", "bpe"), "a task gives ids, and no text to learn a vocabulary from")
    if o.scheduler != "wsd":
        idle["decay_fraction"] = "that has no effect without --scheduler=wsd"
    if not o.loss_watchdog_threshold:
        idle["loss_watchdog_patience"] = "that has no effect without --loss_watchdog_threshold"
    if not o.wandb_project:
        idle |= dict.fromkeys(names("Weights & Biases"), "that has no effect without --wandb_project")
    if not o.portable:
        idle["portable_version"] = "that has no effect without --portable"
    if not o.base_model and re.fullmatch(r"byte|word|bpe|.*\.model", o.tokenizer):
        idle["parse_special_tokens"] = "that has no effect without a tokenizer.json"
    if o.shuffle == 1 and o.mem_len:
        idle["shuffle"] = "1 would empty the memory before every step, and so needs --mem_len=0"
    if o.device == "mps" and o.bf16 is True:
        idle["bf16"] = "mixed precision on MPS is --fp16"
    if o.device == "mps":
        idle["load_in_8bit"] = "MPS has no 8-bit layers"
    if o.base_model:
        from . import features

        idle |= features.idle_in_fine_tuning(o)
    return idle


def _command_conflicts(o: Namespace) -> Iterator[str]:
    commands = [f"--{name}" for name in ("branch_from", *COMMANDS) if getattr(o, name) not in (None, False)]
    revisits = any(getattr(o, name) for name in REVISITS)
    if len(commands) > 1:
        yield f"{' and '.join(commands)} are separate commands: give one at a time"
    if o.at_step is not None and not revisits:
        yield "--at_step belongs to --branch_from, --replay or --inspect: add one"
    if o.resume and not o.logdir:
        yield "--resume needs --logdir: name the run's folder"
    if o.init_from and o.load_state_fn:
        yield "--init_from and --load_state_fn both give weights: give one of them"
    if o.table and not (o.compare or o.sweep):
        yield "--table belongs to --compare or --sweep: add one"
    if (o.plot_x or o.plot_y or o.plot_file) and not (o.plot or o.sweep):
        yield "--plot_x, --plot_y and --plot_file belong to --plot or --sweep: add one"
    if o.tasks and not o.eval:
        yield "--tasks belongs to --eval: add that"
    if o.tasks_dir and not o.tasks:
        yield "--tasks_dir only says where tasks are: name some with --tasks"
    if o.token_losses and not o.eval:
        yield "--token_losses belongs to --eval: add that"
    if o.token_losses and not o.token_losses.endswith((".npy", ".jsonl")):
        yield "--token_losses needs a name that ends in .npy or .jsonl"


def _model_conflicts(o: Namespace) -> Iterator[str]:
    cutoffs = o.cutoffs or []
    has_memory = o.eval_mem_len and (o.eval or o.mem_len)
    if o.same_length and not has_memory:
        yield "--same_length needs memory: set --mem_len (and --eval_mem_len) above 0, or leave it out"
    if o.attn_type == 2 and (o.mem_len or o.eval_mem_len):
        yield "--attn_type=2 (absolute positions) has no memory: set --mem_len=0, or use --attn_type=0"
    if o.attn_type == 4 and o.d_head and o.d_head % 2:
        yield f"rotary positions rotate pairs of channels: make --d_head even, not {o.d_head}"
    if 0 < (o.mem_len or 0) < o.token_shift:
        yield "--token_shift reads from memory: raise --mem_len to at least that"
    if o.attn_type == 4 and o.clamp_len > 0:
        yield "rotary positions cannot be clamped: leave out --clamp_len"
    if cutoffs != sorted(set(cutoffs)):
        yield f"--cutoffs={shown(cutoffs)} must rise: sort them, and drop repeats"
    if cutoffs and o.vocab_size and max(cutoffs) >= o.vocab_size:
        yield (
            f"--cutoffs={shown(cutoffs)} reach beyond the vocabulary of {o.vocab_size}: "
            "lower them, or give only --adaptive"
        )
    if o.div_val > 1 and not (o.adaptive or cutoffs):
        yield "--div_val narrows adaptive clusters: add --adaptive"
    if o.d_embed and o.div_val ** len(cutoffs) > o.d_embed:
        yield f"--div_val={o.div_val} leaves the last cluster no width: lower it, or raise --d_embed"


def _training_conflicts(o: Namespace) -> Iterator[str]:
    warmups = [f"--{name}" for name in WARMUPS if getattr(o, name) is not None]
    tuned_memory = (o.mem_len or 0) if "auto" in (o.batch_size, o.micro_batch_size) else 0
    tuned_eval_memory = (o.eval_mem_len or 0) if o.eval_batch_size == "auto" else 0
    watches_plateaus = o.reduce_lr_on_plateau or o.increase_batch_on_plateau or o.early_stop
    if o.fp16 and o.bf16 is True:
        yield "--fp16 and --bf16 exclude each other: give one of them"
    if (o.static_loss_scale or o.dynamic_loss_scale) and not o.fp16:
        yield "only --fp16 has a loss scale: add it, or give --static_loss_scale=none --no_dynamic_loss_scale"
    if o.device and o.device not in _DEVICES:
        yield f"--device={shown(o.device)}: expected cpu, mps, cuda or cuda:N, with N from 0 to {MAX_CUDA_INDEX}"
    if o.encoding and not _is_encoding(o.encoding):
        yield f"--encoding={shown(o.encoding)} is unknown: try latin-1 or cp1252"
    if len(warmups) > 1:
        yield f"{' and '.join(warmups)} both set the warm-up: give one of them"
    if o.lr != "auto" and o.eta_min > o.lr:
        yield f"--eta_min={o.eta_min} is above --lr={o.lr}: lower it, or give --min_lr_ratio in its place"
    if o.eta_min and o.min_lr_ratio is not None:
        yield "--min_lr_ratio and --eta_min both set the last rate: give one of them"
    if max(tuned_memory, tuned_eval_memory) > MAX_TUNED_MEMORY:
        yield (
            f"an auto batch size is measured with a full memory, of {MAX_TUNED_MEMORY:,} positions at most: "
            "give a number in its place, or lower --mem_len and --eval_mem_len"
        )
    if o.top_p > 1:
        yield f"--top_p={o.top_p} is a probability: give 1 at most"
    if watches_plateaus and not o.eval_interval:
        yield "plateaus are found by evaluations: set --eval_interval above 0"


def conflicts(o: Namespace) -> list[str]:
    """The problems with resolved options, each with its remedy."""
    problems = [*_command_conflicts(o), *_model_conflicts(o), *_training_conflicts(o)]
    if any(getattr(o, name) for name in ("base_model", "merge_lora", "mix", "portable", *REVISITS)):
        from . import features

        problems += features.conflicts(o)
    return problems
