"""Fill in the options that were left out. The caller's Namespace is never changed: the result is a new one."""

import math
from argparse import Namespace
from typing import Any

from .checks import beyond_limits, conflicts, family, misplaced
from .code import is_code
from .flags import ADAMS, BUDGETS, FLAGS, LAMBS, PER_EPOCH, PORTABLE_VERSION, READER_VERSION
from .inheritance import derived_then
from .options import Options, convert, defaults, only_uses_model, refuse

WORD_DATASETS = "wt103", "wt2", "ptb", "lm1b"
TRANSFORMERS_INIT_STD = 0.02
_RATES = {"lamb": 0.02, "fused_lamb": 0.01, "sgd": 1.0, "adagrad": 0.02, "muon": 0.03}


def fill(o: Namespace, **values: Any) -> None:
    for name, value in values.items():
        if getattr(o, name) is None:
            setattr(o, name, value)


def resolve(
    args: Namespace,
    workers: int,
    saved: Options | None = None,
    resuming: bool = False,
    problems: list[str] | None = None,
    source: object = "the checkpoint",
) -> Namespace:
    """Every option's value, checked. `saved` is what the run starts from, if anything, and `source` its name.

    fit_vocabulary() and fit_intervals() add what depends on the data. `auto` stays until tuning replaces it.
    """
    problems = list(problems or [])
    ours = {name: value for name, value in vars(args).items() if name in FLAGS}
    o = Namespace(**vars(args) | defaults() | convert(ours, problems))
    o.objects = {}  # for each option that names code, once it is loaded
    if o.bpe and o.tokenizer not in (None, "bpe"):
        problems.append(f"--bpe and --tokenizer={o.tokenizer} disagree: give one of them")
    if o.bpe:
        fill(o, tokenizer="bpe")
    for name, problem in beyond_limits(o, stored=saved["options"] if saved else {}).items():
        problems.append(problem)
        setattr(o, name, FLAGS[name].default)  # or it would cause other problems, which mislead
    problems += misplaced(o, inherited=saved["resolved"] if saved else {})
    if saved:
        vars(o).update(derived_then(saved, resuming, o, source))

    _fill_model(o)
    _fill_optimizer(o)
    if all(getattr(o, name) is None for name in BUDGETS):
        if o.datasets:
            o.epochs = 1.0
        else:
            o.max_steps = 1500
    has_precision = o.fp16 or o.tf32 or o.portable
    fill(o, bf16=False if has_precision or only_uses_model(o) else "auto")
    if o.portable:
        o.exact_reduce = True
        fill(o, portable_version=PORTABLE_VERSION)
        workers = 1  # the bits depend on the micro-batch size, so that must not follow from the workers
    problems += divide_batch(o, workers)
    fill(o, reader_version=READER_VERSION)
    if o.mix or not (o.datasets or is_code(o.data)):  # chats are always shuffled
        fill(o, shuffle=_shuffle_interval(o))
    refuse([*problems, *conflicts(o)])
    return o


def _shuffle_interval(o: Namespace) -> int:
    """Each jump empties the memory, so a long memory needs a high one. A low one lets few rows follow --mix."""
    if o.max_epoch_batches and not o.mix:  # it is meant to repeat the same text
        return 0
    if o.mem_len == 0:
        return 1
    if o.mix:
        return 4 if o.batch_size == "auto" else min(16, 2 * o.batch_size)
    return 16 * math.ceil((o.mem_len or 1) / o.tgt_len)


def _fill_model(o: Namespace) -> None:
    kind = family(o)
    if kind == "pretrained":
        _fill_fine_tuning(o)
    else:
        fill(o, tgt_len=64, tokenizer="word" if o.dataset in WORD_DATASETS else "byte")
    if kind == "xl":
        fill(o, d_head=max(1, o.d_model // o.n_head), d_embed=o.d_model, d_inner=4 * o.d_model)
        has_memory = o.attn_type != 2 and not is_code(o.data)  # a task's rows do not go on in the next batch
        fill(o, mem_len=o.tgt_len if has_memory else 0, init_std=round(0.7 / math.sqrt(o.d_model), 4))
    # For a model from a file, mem_len stays None: it remembers as much as it likes.
    if kind == "transformers":
        fill(o, mem_len=0, max_positions=max(o.tgt_len, o.eval_tgt_len or 0), init_std=TRANSFORMERS_INIT_STD)
    fill(o, eval_tgt_len=o.tgt_len, eval_mem_len=o.mem_len)


def _fill_fine_tuning(o: Namespace) -> None:
    fill(o, tgt_len=512, mem_len=0, optim="adamw")
    if o.dataset == "chat" and (o.data or o.mix):
        # Other code tells chats from text by o.datasets. In a mix, text/mix_sources.py finds out which are chats.
        fill(o, datasets=[{"path": path} for path in sorted(o.mix or [o.data])])
    if o.datasets:
        fill(o, sample_packing=True)
    is_alpaca = o.datasets and all(entry.get("type") == "alpaca" for entry in o.datasets)
    if is_alpaca and not o.chat_template_jinja:  # in axolotl, that type also chooses the prompt's format
        fill(o, chat_template="alpaca")
    if o.adapter:
        fill(o, lora_r=8, lora_alpha=16.0, lora_dropout=0.0)
    if o.relora_steps:
        fill(o, relora_warmup_steps=10, relora_anneal_steps=1, relora_prune_ratio=0.9)


def default_rate(o: Namespace) -> float:
    if o.base_model and (o.optim.startswith("adam") or is_code(o.optim)):
        return 2e-4 if o.adapter else 2e-5
    is_adam = o.optim in ADAMS or (o.optim == "fused_lamb" and not o.wd)  # which then applies no trust ratio
    return 2e-3 if is_adam else _RATES.get(o.optim, 1e-3)


def _fill_optimizer(o: Namespace) -> None:
    fill(o, optim="lamb", decay_all=False)
    fill(o, lr=default_rate(o))
    if o.optim in ("sgd", "muon"):
        fill(o, mom=0.9 if o.optim == "muon" else 0.0)
    if o.optim == "lamb":
        fill(o, adam_beta1=0.8, adam_beta2=0.95)
    if o.optim not in ("sgd", "adagrad") and not is_code(o.optim):
        fill(o, adam_beta1=0.9, adam_beta2=0.95 if o.optim == "muon" else 0.999)
        fill(o, adam_epsilon=1e-6 if o.optim in LAMBS else 1e-8)
    if o.scheduler == "wsd":
        fill(o, decay_fraction=0.2)


def divide_batch(o: Namespace, workers: int) -> list[str]:
    """batch_size = micro_batch_size * gradient_accumulation_steps * workers, where they divide evenly."""
    batch, micro = o.batch_size, o.micro_batch_size
    steps = None if o.gradient_accumulation_steps == "auto" else o.gradient_accumulation_steps
    usual = 4 if o.base_model else 16
    if "auto" in (batch, micro):
        fill(o, batch_size=usual)
        return [f"--gradient_accumulation_steps={steps} with an auto batch: make it auto too"] if steps else []

    contradict = batch and micro and steps and batch != micro * steps * workers
    if batch is None:
        follows_from_micro = micro and (steps or micro > usual or o.base_model)
        batch = micro * (steps or 1) * workers if follows_from_micro else usual
    micro = micro or math.ceil(batch / (workers * (steps or 1)))
    derived = math.ceil(math.ceil(batch / micro) / workers)
    o.batch_size, o.micro_batch_size, o.gradient_accumulation_steps = batch, micro, derived
    fill(o, eval_batch_size=micro)
    if micro > batch:
        return [f"--micro_batch_size={micro} exceeds --batch_size={batch}: lower it, or leave it out"]
    if contradict or (steps and derived != steps):
        product = f"--micro_batch_size={micro} x --gradient_accumulation_steps={steps} x {workers} worker(s)"
        return [f"--batch_size={batch} is not {product}: give --gradient_accumulation_steps=auto, and it is derived"]
    return []


def fit_intervals(o: Namespace, batches_per_epoch: int) -> None:
    for per_epoch, interval in PER_EPOCH.items():
        if times := getattr(o, per_epoch):
            setattr(o, interval, math.ceil(batches_per_epoch / times))


def fit_shuffle(o: Namespace, batches_per_epoch: int) -> None:
    """For a derived --shuffle. If a row never jumped within an epoch, every seed would read the same batches."""
    if o.shuffle and not o.mix:
        o.shuffle = min(o.shuffle, max(2, batches_per_epoch // 4))


def fit_vocabulary(o: Namespace, vocab_size: int) -> None:
    """Set the vocabulary's size, and the cutoffs that go with it."""
    o.vocab_size = vocab_size
    if o.adaptive and not o.cutoffs:
        if vocab_size > 100_000:  # the published cutoffs for WikiText-103
            o.cutoffs = [cutoff for cutoff in (20_000, 40_000, 200_000) if cutoff < 0.8 * vocab_size]
        else:
            o.cutoffs = sorted({max(1, vocab_size // 8), vocab_size // 2})
    o.cutoffs = o.cutoffs or []
    o.adaptive = bool(o.cutoffs)
    refuse([*conflicts(o)])
