"""Options that cannot go together, and options that deserve a warning."""

import codecs
import math
import os
import re
from argparse import Namespace
from typing import Any

from .flags import COMMANDS, DATA, FEATURES, FLAGS, PER_EPOCH, PORTABLE_VERSION, REVISITS, WARMUPS, names
from .kinds import Limited, is_model_file, multiplier, short_number
from .yamlfile import shown

MAX_SAMPLE = 100_000  # tokens in a run's sample. --generate shows its text as it comes, and may go on for ever.
MAX_BPE_SIZE = 10**7
MAX_UPDATE = 1e38  # float32 ends at 3.4e38
MAX_TUNED_MEMORY = 100_000  # positions. Tuning fills a memory, one segment at a time, before it measures.
MAX_CUDA_INDEX = 127  # torch keeps it in one signed byte, and would read cuda:256 as cuda:0

# Those of our flags that also shape a transformers type.
TRANSFORMERS_FLAGS = (
    *("n_layer", "n_head", "d_head", "d_model", "d_inner", "max_positions"),
    *("dropout", "dropatt", "not_tied", "init_std"),
)
_FIRST_READERS_KEYS = (
    *("path", "type", "split", "name", "revision", "data_files", "ds_type"),
    *("field_messages", "message_field_role", "message_field_content"),
)


def is_encoding(name: str) -> bool:
    try:
        codecs.lookup(name)
        "".encode(name)  # refuses codecs that are not for text
    except (LookupError, UnicodeError):
        return False
    return True


def _is_device(name: str) -> bool:
    return name in ("cpu", "mps", "cuda", *(f"cuda:{index}" for index in range(MAX_CUDA_INDEX + 1)))


def beyond_limits(o: Namespace, stored: dict[str, Any]) -> dict[str, str]:
    """Option -> its problem. A value that the `stored` run has already is exempt, so that every run still opens."""
    problems = {}
    for name, flag in FLAGS.items():
        value = getattr(o, name)
        if isinstance(flag.kind, Limited) and not flag.kind.allows(value):
            problems[name] = f"--{name}={short_number(value)}: expected {flag.kind.described}"
    if o.generate is None and (o.max_new_tokens or 0) > MAX_SAMPLE:
        problems["max_new_tokens"] = (
            f"--max_new_tokens={short_number(o.max_new_tokens)}: a run's samples have at most {MAX_SAMPLE:,} tokens. "
            "Lower it; --generate writes longer texts"
        )
    if o.tokenizer == "bpe" and (o.vocab_size or 0) > MAX_BPE_SIZE:
        problems["vocab_size"] = (
            f"--vocab_size={short_number(o.vocab_size)}: BPE learns at most {MAX_BPE_SIZE:,} tokens. Lower it"
        )
    problems = {name: problem for name, problem in problems.items() if getattr(o, name) != stored.get(name)}

    is_new = any(getattr(o, name) != stored.get(name) for name in ("lr", "wd", "adam_beta1", "param_groups"))
    if is_new and not problems and _update_overflows(o):
        problems["lr"] = (
            "an update would overflow float32: lower --lr, --wd or --adam_beta1, or lr_scale or wd in --param_groups"
        )
    return problems


def _update_overflows(o: Namespace) -> bool:
    """Optimizers multiply these settings, and torch refuses a product that float32 cannot hold."""
    peak = 1.0 if o.lr in (None, "auto") else o.lr
    bias_correction = 1 / (1 - (o.adam_beta1 or 0))
    groups: list[dict[str, Any]] = [*(o.param_groups or ()), {}]  # the last is of the parameters that none matches
    for group in groups:
        rate, decay = peak * group.get("lr_scale", 1), group.get("wd", o.wd)
        if max(rate, decay) > multiplier.most or rate * max(decay, bias_correction) > MAX_UPDATE:
            return True
    return False


def family(o: Namespace) -> str:
    """Where the model comes from: "xl", "file", "transformers" (with random weights) or "pretrained"."""
    model = getattr(o, "model", "xl")  # a caller's own Namespace may lack it
    if o.base_model:
        return "pretrained"
    if is_model_file(model):
        return "file"
    return "xl" if model == "xl" else "transformers"


def misplaced(o: Namespace, inherited: dict[str, Any]) -> list[str]:
    """Given options that belong to another kind of model, or to a feature that is off."""

    def given(*names: str) -> str:
        return ", ".join(f"--{name}" for name in names if getattr(o, name) != FLAGS[name].default)

    def on(name: str) -> bool:
        return bool(getattr(o, name) or inherited.get(name))

    model = inherited.get("model", "xl") if o.model == "xl" else o.model
    kind = family(Namespace(model=model, base_model=on("base_model")))
    of_any_model = "model", "model_args", "tgt_len"
    of_xl = [name for name in (*names("Model", "Initialisation"), "eval_mem_len") if name not in of_any_model]
    of_xl = [name for name in of_xl if getattr(o, name) != 0]  # any model can do without memory or dropout
    of_xl_alone = [name for name in of_xl if name not in TRANSFORMERS_FLAGS]
    of_lora = [name for name in FLAGS if name.startswith(FEATURES["adapter"])]
    of_relora = [name for name in FLAGS if name.startswith(FEATURES["relora_steps"])]
    pretrained = kind == "pretrained"
    data = [f"--{name}" for name in DATA if getattr(o, name, None)]
    use_model_args = f"--model={model} does not read that; give its settings in --model_args"
    if o.config:
        use_model_args += f", and leave these out of the flags and of --config={o.config}"
    rules = [
        (
            pretrained and given("model", "model_args", *of_xl, "tokenizer", "vocab_size"),
            "--base_model brings its own shape and tokenizer; leave that out",
        ),
        (
            kind == "xl" and given("model_args", "max_positions"),
            "that is for another --model. Transformer-XL takes flags",
        ),
        (kind == "file" and given(*of_xl), use_model_args),
        (kind == "transformers" and given(*of_xl_alone), use_model_args),
        (not pretrained and given(*names("Fine-tuning", "Chats")), "that is for fine-tuning; add --base_model"),
        (not pretrained and o.dataset == "chat" and "--dataset=chat", "chats are for fine-tuning; add --base_model"),
        (pretrained and not on("adapter") and given(*of_lora), "there is no adapter; add --adapter=lora"),
        (pretrained and not on("relora_steps") and given(*of_relora), "that is for ReLoRA; add --relora_steps"),
        (len(data) > 1 and " and ".join(data), "each names the data; give one of them"),
        (o.dataset == "chat" and not data and "--dataset=chat", "name the chats with --data"),
    ]
    for per_epoch, interval in PER_EPOCH.items():
        rules.append((given(interval) and given(per_epoch), f"that sets --{interval}; give one of them"))
    return [f"{flags}: {message}" for flags, message in rules if flags]


def _needing_second_reader(o: Namespace) -> list[str]:
    flags = [f"--{name}" for name in ("train_on_inputs", "eot_tokens", "parse_special_tokens") if getattr(o, name)]
    return flags + sorted({key for entry in o.datasets or () for key in entry if key not in _FIRST_READERS_KEYS})


def fine_tuning_conflicts(o: Namespace) -> list[tuple[Any, str]]:
    quantised = o.load_in_8bit or o.load_in_4bit
    too_new = _needing_second_reader(o) if o.reader_version == 1 else []
    return [
        (o.relora_steps and not o.adapter, "ReLoRA (--relora_steps) restarts an adapter: add --adapter=lora"),
        (o.relora_steps and o.scheduler == "one_cycle", "ReLoRA does not go with one_cycle: use --scheduler=cosine"),
        (o.relora_steps and o.ema, "--ema cannot average adapters across ReLoRA's restarts: give one of them"),
        (o.load_in_8bit and o.load_in_4bit, "--load_in_8bit and --load_in_4bit exclude each other: give one of them"),
        (o.adapter == "qlora" and o.load_in_8bit, "qlora is 4-bit: replace --load_in_8bit with --load_in_4bit"),
        (o.adapter == "qlora" and not (o.load_in_4bit or o.merge_lora), "qlora needs a 4-bit base: add --load_in_4bit"),
        (quantised and not o.adapter, "a quantised base cannot learn: add --adapter=lora, or load it whole"),
        (
            o.merge_lora and quantised,
            "--merge_lora cannot merge into a quantised load: add --no_load_in_8bit --no_load_in_4bit, or use --export",
        ),
        (o.merge_lora and not o.adapter, "--merge_lora needs a run with an adapter: name it with --init_from"),
        (o.datasets and o.eval_tgt_len != o.tgt_len, "chats are scored whole: leave out --eval_tgt_len"),
        (
            o.chat_template and o.chat_template_jinja,
            "--chat_template and --chat_template_jinja both give the template: give one of them",
        ),
        (too_new, f"--reader_version=1 cannot follow {', '.join(too_new)}: start a new run with --reader_version=2"),
    ]


def _mix_conflicts(o: Namespace) -> list[tuple[Any, str]]:
    return [
        (o.valid_data, "each source of --mix has its own validation split: leave out --valid_data"),
        (o.max_epoch_batches, "the sources of --mix have no epoch in common: leave out --max_epoch_batches"),
        (o.shuffle == 0, "--mix deals out the rows anew after every --shuffle segments: give 1 or more"),
        (o.reader_version == 1, "--mix needs the present reader: leave out --reader_version"),
    ]


def _portable_conflicts(o: Namespace) -> list[tuple[Any, str]]:
    exports = o.export or o.merge_lora
    trains = not (exports or o.eval or o.generate is not None)
    by_machine = ["tf32", "compile", "load_in_8bit", "load_in_4bit"]
    if not exports:  # where these only name the type of the files
        by_machine = ["fp16", "bf16", *by_machine]
    uncovered = [f"--{name}" for name in by_machine if getattr(o, name)]
    if trains and o.optim == "adamw_8bit":
        uncovered.append("--optim=adamw_8bit")
    if o.device == "mps":  # it has no float64
        uncovered.append("--device=mps")
    sizes = "batch_size", "micro_batch_size", "eval_batch_size"
    timed = [f"--{name}=auto" for name in sizes if getattr(o, name) == "auto"]
    return [
        (
            uncovered,
            f"--portable computes in float32, by rules of its own, and cannot cover {', '.join(uncovered)}: "
            "turn that off or, unless this is a resume, give --no_portable",
        ),
        (timed, f"--portable cannot have {', '.join(timed)}, which is found by timing this machine: give a number"),
        (
            (o.portable_version or 0) > PORTABLE_VERSION,
            f"this release has version {PORTABLE_VERSION} of the portable arithmetic, and not "
            f"--portable_version={o.portable_version}: upgrade samebits",
        ),
    ]


def _revisit_conflicts(o: Namespace) -> list[tuple[Any, str]]:
    flag = next((name for name in REVISITS if getattr(o, name)), None)
    if flag is None:
        return [(o.at_step is not None, "--at_step belongs to --branch_from, --replay or --inspect: add one of them")]
    unused = ["load_state_fn"]
    if not o.branch_from:
        unused += ["resume", "stop_after_minutes", "profile"]
    if not (o.branch_from or hasattr(o, "options_until")):  # which sets a stop of its own
        unused.append("stop_at_step")
    if o.inspect:
        unused.append("save_state_fn")
    given = [f"--{name}" for name in unused if getattr(o, name) is not FLAGS[name].default]
    return [(given, f"{', '.join(given)} does not go with --{flag}: leave it out. --at_step names the step")]


def conflicts(o: Namespace) -> list[str]:
    """The problems with resolved options, each with its remedy."""
    o = Namespace(**{name: flag.default for name, flag in FLAGS.items()} | vars(o))  # a script's may lack new flags
    commands = [f"--{name}" for name in ("branch_from", *COMMANDS) if getattr(o, name) not in (None, False)]
    warmups = [f"--{name}" for name in WARMUPS if getattr(o, name) is not None]
    cutoffs = o.cutoffs or []
    has_memory = o.eval_mem_len and (o.eval or o.mem_len)
    tuned_memory = (o.mem_len or 0) if "auto" in (o.batch_size, o.micro_batch_size) else 0
    tuned_eval_memory = (o.eval_mem_len or 0) if o.eval_batch_size == "auto" else 0
    watches_plateaus = o.reduce_lr_on_plateau or o.increase_batch_on_plateau or o.early_stop
    rules: list[tuple[Any, str]] = [
        (len(commands) > 1, f"{' and '.join(commands)} are separate commands: give one at a time"),
        (o.resume and not o.logdir, "--resume needs --logdir: name the run's folder"),
        (o.init_from and o.load_state_fn, "--init_from and --load_state_fn both give weights: give one of them"),
        (o.tasks and not o.eval, "--tasks belongs to --eval: add that"),
        (o.tasks_dir and not o.tasks, "--tasks_dir only says where tasks are: name some with --tasks"),
        (o.token_losses and not o.eval, "--token_losses belongs to --eval: add that"),
        (
            o.token_losses and not o.token_losses.endswith((".npy", ".jsonl")),
            "--token_losses needs a name that ends in .npy or .jsonl",
        ),
        (o.fp16 and o.bf16 is True, "--fp16 and --bf16 exclude each other: give one of them"),
        (
            (o.static_loss_scale or o.dynamic_loss_scale) and not o.fp16,
            "only --fp16 has a loss scale: add it, or give --static_loss_scale=none --no_dynamic_loss_scale",
        ),
        (
            o.device and not _is_device(o.device),
            f"--device={shown(o.device)}: expected cpu, mps, cuda or cuda:N, with N from 0 to {MAX_CUDA_INDEX}",
        ),
        (
            o.encoding and not is_encoding(o.encoding),
            f"--encoding={shown(o.encoding)} is unknown: try latin-1 or cp1252",
        ),
        (
            o.same_length and not has_memory,
            "--same_length needs memory: set --mem_len (and --eval_mem_len) above 0, or leave it out",
        ),
        (
            o.attn_type == 2 and (o.mem_len or o.eval_mem_len),
            "--attn_type=2 (absolute positions) has no memory: set --mem_len=0, or use --attn_type=0",
        ),
        (
            o.attn_type == 4 and o.d_head and o.d_head % 2,
            f"rotary positions turn pairs: make --d_head even, not {o.d_head}",
        ),
        (0 < (o.mem_len or 0) < o.token_shift, "--token_shift reads from memory: raise --mem_len to it"),
        (o.attn_type == 4 and o.clamp_len > 0, "rotary positions cannot be clamped: leave out --clamp_len"),
        (cutoffs != sorted(set(cutoffs)), f"--cutoffs={shown(cutoffs)} must rise: sort them, and drop repeats"),
        (
            cutoffs and o.vocab_size and max(cutoffs) >= o.vocab_size,
            f"--cutoffs={shown(cutoffs)} reach beyond the vocabulary of {o.vocab_size}: "
            "lower them, or give only --adaptive",
        ),
        (o.div_val > 1 and not (o.adaptive or cutoffs), "--div_val narrows adaptive clusters: add --adaptive"),
        (
            o.d_embed and o.div_val ** len(cutoffs) > o.d_embed,
            f"--div_val={o.div_val} leaves the last cluster no width: lower it, or raise --d_embed",
        ),
        (len(warmups) > 1, f"{' and '.join(warmups)} both set the warm-up: give one of them"),
        (o.lr != "auto" and o.eta_min > o.lr, f"--eta_min={o.eta_min} is above --lr={o.lr}: lower it"),
        (
            max(tuned_memory, tuned_eval_memory) > MAX_TUNED_MEMORY,
            f"an auto batch size is measured with a full memory, of {MAX_TUNED_MEMORY:,} positions at most: "
            "give a number in its place, or lower --mem_len and --eval_mem_len",
        ),
        (o.top_p > 1, f"--top_p={o.top_p} is a probability: give 1 at most"),
        (watches_plateaus and not o.eval_interval, "plateaus are found by evaluations: set --eval_interval above 0"),
    ]
    rules += _revisit_conflicts(o)
    if o.portable:
        rules += _portable_conflicts(o)
    if getattr(o, "mix", None):
        rules += _mix_conflicts(o)
    return [message for broken, message in (*rules, *fine_tuning_conflicts(o)) if broken]


def cautions(o: Namespace, total_steps: int, warmup_steps: int, workers: int) -> list[str]:
    """What is allowed, but probably not meant."""
    adam = [f"--{name}" for name in ("adam_beta1", "adam_beta2", "adam_epsilon") if getattr(o, name) is not None]
    wandb = [f"--{name}" for name in names("Weights & Biases") if getattr(o, name, None)]
    last_skipped = max(getattr(o, "skip_steps", None) or [0])
    idle = workers - math.ceil(o.batch_size / o.micro_batch_size)
    rules = [
        (adam and o.optim in ("sgd", "adagrad"), f"{', '.join(adam)}: no effect, {o.optim} has no Adam moments"),
        (o.mom and o.optim not in ("sgd", "muon"), f"--mom has no effect on {o.optim}; its momentum is --adam_beta1"),
        (o.decay_fraction is not None and o.scheduler != "wsd", "--decay_fraction has no effect but on wsd"),
        (
            warmup_steps > total_steps,
            f"the warm-up ({warmup_steps} steps) outlasts the run ({total_steps}); --warmup_steps shortens it",
        ),
        (last_skipped > total_steps, f"--skip_steps names step {last_skipped}, and the run has {total_steps}"),
        (wandb and not o.wandb_project, f"{', '.join(wandb)}: no effect without --wandb_project"),
        (
            getattr(o, "portable_version", None) and not o.portable,
            "--portable_version has no effect without --portable",
        ),
        (o.zero_init and "lamb" in o.optim, "LAMB barely moves a matrix that starts at zero; try --optim=muon"),
        (o.adapter and "lamb" in o.optim, "LAMB barely moves a matrix that starts at zero; try --optim=adamw"),
        (o.model_revision and os.path.isdir(o.base_model), "--model_revision has no effect on a folder"),
        (o.base_model and o.compile, "--compile has no effect on a pretrained model"),
        (
            not o.datasets and (o.sample_packing or o.pad_to_sequence_len or o.val_set_size is not None),
            "--data is read as plain text, so packing, padding and --val_set_size have no effect; "
            "if it holds chats, add --dataset=chat",
        ),
        (
            o.relora_steps and o.relora_warmup_steps + o.relora_anneal_steps > o.relora_steps,
            "ReLoRA's warm-up and annealing outlast --relora_steps, so the rate never returns to its schedule",
        ),
        (
            not o.datasets and (o.train_on_inputs or o.eot_tokens),
            "--data is read as plain text, so --train_on_inputs and --eot_tokens have no effect",
        ),
        (
            o.parse_special_tokens and not o.base_model and re.fullmatch(r"byte|word|bpe|.*\.model", o.tokenizer),
            "--parse_special_tokens has no effect but on a tokenizer.json",
        ),
        (
            o.loss_watchdog_patience != FLAGS["loss_watchdog_patience"].default and not o.loss_watchdog_threshold,
            "--loss_watchdog_patience has no effect without --loss_watchdog_threshold",
        ),
        (o.datasets and o.max_tokens, "with chats, --max_tokens counts --tgt_len tokens for each row, full or not"),
        (o.shuffle and o.datasets and not o.mix, "--shuffle has no effect on chats, which are always shuffled"),
        (
            o.shuffle and o.mem_len and (o.shuffle - 1) * o.tgt_len < o.mem_len,
            f"with --shuffle={o.shuffle}, memory empties before it is full, which evaluation's does not; "
            "raise --shuffle, or lower --mem_len",
        ),
        (
            o.mix and 2 * o.shuffle > 0.01 * 1000 * o.batch_size,  # a source may be two blocks off its share
            f"with --shuffle={o.shuffle} and {o.batch_size} row(s), 1,000 steps may miss the weights of --mix by over "
            "1%; lower --shuffle",
        ),
        (idle > 0, f"{idle} of {workers} workers get no micro-batch; a smaller --micro_batch_size would employ them"),
        (not o.deterministic, "--no_deterministic: on CUDA, runs and resumes will not repeat bit for bit"),
    ]
    return [message for applies, message in rules if applies]
