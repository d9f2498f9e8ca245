"""Options that cannot go together, and options that deserve a warning."""

import codecs
import re
from argparse import Namespace

from .flags import COMMANDS


def is_encoding(name: str) -> bool:
    try:
        codecs.lookup(name)
        "".encode(name)  # refuses codecs that are not for text
    except LookupError:
        return False
    return True


def conflicts(o: Namespace) -> list[str]:
    """The problems with resolved options, each with its remedy."""
    commands = [f"--{name}" for name in COMMANDS if getattr(o, name) not in (None, False)]
    cutoffs, lr = o.cutoffs or [], None if o.lr == "auto" else o.lr
    watches_plateaus = o.reduce_lr_on_plateau or o.increase_batch_on_plateau or o.early_stop
    rules = [
        (len(commands) > 1, f"{' and '.join(commands)} are separate commands: give one at a time"),
        (o.resume and not o.logdir, "--resume needs --logdir: name the run's folder"),
        (o.init_from and o.load_state_fn, "--init_from and --load_state_fn both give weights: give one of them"),
        (o.token_losses and not o.eval, "--token_losses belongs to --eval: add that"),
        (
            o.token_losses and not o.token_losses.endswith((".npy", ".jsonl")),
            "--token_losses needs a name that ends in .npy or .jsonl",
        ),
        (o.fp16 and o.bf16, "--fp16 and --bf16 exclude each other: give one of them"),
        (
            (o.static_loss_scale or o.dynamic_loss_scale) and not o.fp16,
            "only --fp16 has a loss scale: add it, or give --static_loss_scale=none --no_dynamic_loss_scale",
        ),
        (
            o.device and not re.fullmatch(r"cpu|mps|cuda(:\d+)?", o.device),
            f"--device={o.device}: expected cpu, mps, cuda or cuda:N",
        ),
        (o.encoding and not is_encoding(o.encoding), f"--encoding={o.encoding} is unknown: try latin-1 or cp1252"),
        (
            o.same_length and not (o.eval_mem_len if o.eval else o.mem_len and o.eval_mem_len),
            "--same_length needs memory: set --mem_len (and --eval_mem_len) above 0, or leave it out",
        ),
        (
            o.attn_type == 2 and (o.mem_len or o.eval_mem_len),
            "--attn_type=2 (absolute positions) has no memory: set --mem_len=0, or use --attn_type=0",
        ),
        (o.attn_type == 4 and o.d_head % 2, f"rotary positions turn pairs: make --d_head even, not {o.d_head}"),
        (o.attn_type == 4 and o.clamp_len > 0, "rotary positions cannot be clamped: leave out --clamp_len"),
        (cutoffs != sorted(set(cutoffs)), f"--cutoffs={cutoffs} must rise: sort them, and drop repeats"),
        (
            cutoffs and o.vocab_size and max(cutoffs) >= o.vocab_size,
            f"--cutoffs={cutoffs} reach beyond the vocabulary of {o.vocab_size}: lower them, or give only --adaptive",
        ),
        (o.div_val > 1 and not (o.adaptive or cutoffs), "--div_val narrows adaptive clusters: add --adaptive"),
        (
            o.div_val ** len(cutoffs) > o.d_embed,
            f"--div_val={o.div_val} leaves the last cluster no width: lower it, or raise --d_embed",
        ),
        (
            o.warmup_steps is not None and o.warmup_tokens is not None,
            "--warmup_steps and --warmup_tokens both set the warm-up: give one of them",
        ),
        (lr is not None and o.eta_min > lr, f"--eta_min={o.eta_min} is above --lr={lr}: lower it"),
        (o.top_p > 1, f"--top_p={o.top_p} is a probability: give 1 at most"),
        (watches_plateaus and not o.eval_interval, "plateaus are found by evaluations: set --eval_interval above 0"),
    ]
    return [message for broken, message in rules if broken]


def cautions(o: Namespace, total_steps: int, warmup_steps: int, workers: int) -> list[str]:
    """What is allowed, but probably not meant."""
    adam = [f"--{name}" for name in ("adam_beta1", "adam_beta2", "adam_epsilon") if getattr(o, name) is not None]
    idle = workers - -(-o.batch_size // o.micro_batch_size)
    rules = [
        (adam and o.optim in ("sgd", "adagrad"), f"{', '.join(adam)}: no effect, {o.optim} has no Adam moments"),
        (o.mom and o.optim not in ("sgd", "muon"), f"--mom has no effect on {o.optim}; its momentum is --adam_beta1"),
        (o.decay_fraction is not None and o.scheduler != "wsd", "--decay_fraction has no effect but on wsd"),
        (
            warmup_steps > total_steps,
            f"the warm-up ({warmup_steps} steps) outlasts the run ({total_steps}); --warmup_steps shortens it",
        ),
        (o.zero_init and "lamb" in o.optim, "LAMB barely moves a matrix that starts at zero; try --optim=muon"),
        (idle > 0, f"{idle} of {workers} workers get no micro-batch; a smaller --micro_batch_size would employ them"),
        (not o.deterministic, "--no_deterministic: on CUDA, runs and resumes will not repeat bit for bit"),
    ]
    return [message for applies, message in rules if applies]
