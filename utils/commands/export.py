"""--export and --merge_lora: write the model to a folder that appears whole, or not at all."""

import shutil
from argparse import Namespace
from pathlib import Path
from types import ModuleType

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from .. import g, hub, ownership
from ..config.checks import family
from ..errors import Refusal, log
from ..files import partial_name, settle
from ..model.weights import load_weights
from ..run import checkpoint, evaluation, exports, outputs
from .using import check_has_model, load_model, load_tokenizer

_TEXT = "The tide came in at noon, and the boats left the harbour one by one. How many were there? Seven, she said."


def _default_target(o: Namespace) -> Path:
    """Where --merge_lora writes: beside the model, but never inside a checkpoint, which the run may delete."""
    model = Path(o.logdir or o.init_from or o.load_state_fn or ".")
    folder = model.parent if model.is_file() else model
    part = ownership.part_of_run(folder)
    if part and part.name.startswith("checkpoint-"):
        return part.with_name(part.name.replace("checkpoint", "merged"))
    return folder / "merged"


def export(train: ModuleType) -> None:
    o = g.options
    flag = "--export" if o.export else "--merge_lora"
    target = Path(o.export) if o.export else _default_target(o)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise Refusal(f"{flag}: {target} is not empty. Name a new folder with --export.")
    outputs.check(target, f"{flag}: {target}")
    if family(o) in ("pretrained", "transformers"):
        hub.check_name(target.absolute(), flag)

    dtype = torch.float16 if o.fp16 and g.args.fp16 else None
    if o.bf16 and str(g.args.bf16) != "auto":  # which picks a type for the device, and is no request to round the files
        dtype = torch.bfloat16
    # Here --fp16 and --bf16 give the type of the files. The model is loaded unrounded, to compare the files with it.
    for options in (vars(o), g.given):
        options.update(fp16=False, bf16=False)
    check_has_model(flag)
    load_model(train, load_tokenizer())

    scratch = target.absolute().with_name(partial_name(target.absolute()))
    try:
        ownership.remove_unfinished_exports(target.absolute())
        scratch.mkdir(parents=True)
        (scratch / ownership.RUN_MARK).touch()
        exports.write(g.state, scratch, g.origin.saved.get("data"))
        if dtype:
            _convert(scratch, dtype)
        settle(scratch)
        scratch.replace(target)
    except (OSError, SafetensorError) as error:
        raise Refusal(f"{flag}: {target} cannot be written: {error}. Name another folder.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    log.info(f"exported to {target}, in {str(dtype).removeprefix('torch.')}" if dtype else f"exported to {target}")
    _report_distance(target)


def _convert(folder: Path, dtype: torch.dtype) -> None:
    """Round the exported weights, one shard at a time. An adapter beside them stays float32, as in peft."""
    size = 0
    for shard in folder.glob("*.safetensors"):
        stored = load(shard.read_bytes())
        tensors = {name: x.to(dtype) if x.is_floating_point() else x for name, x in stored.items()}
        if any(x.isinf().sum() > stored[name].isinf().sum() for name, x in tensors.items()):
            raise Refusal("a weight is too large for float16. Give --bf16 in place of --fp16.")
        save_file(tensors, shard, {"format": "pt"})
        size += sum(x.nbytes for x in tensors.values())
    if (folder / "config.json").exists():
        from ..finetune.merged import edit_json, set_dtype

        edit_json(folder / "config.json", lambda config: set_dtype(config, dtype))
        edit_json(folder / "model.safetensors.index.json", lambda index: index["metadata"].update(total_size=size))


def _report_distance(folder: Path) -> None:
    """Load what was written, and compare it with the run's model on one text."""
    model, o, tokenizer = g.state.model, g.options, g.state.about.tokenizer
    ids = range(min(tokenizer.size, 64)) if tokenizer.kind == "ids" else map(int, tokenizer.encode(_TEXT))
    tokens = torch.tensor([[*tokenizer.opening, *ids][: o.tgt_len]])
    try:
        with evaluation.observing():
            compare = getattr(model, "logits_here_and_in", _log_probs_here_and_in)
            ours, theirs = compare(folder, tokens)
    except Exception as error:  # out of memory, or an error in a user's model; the export is complete anyway
        log.warning(f"the export could not be compared with the run: {error}")
        return
    is_masked = ours.isinf() & (ours == theirs)  # a user's model may rule tokens out
    distance = (ours - theirs)[~is_masked].abs().max()
    spread = ours[~is_masked].std()
    line = f"the export's logits are within {distance:.2g} of the run's, whose standard deviation is {spread:.2g}"
    if o.load_in_4bit or o.load_in_8bit:
        line += ". The run had a quantised base, and the export has the original"
    log.info(line)


def _log_probs_here_and_in(folder: Path, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The run's log-probabilities and the export's, for a model that transformers cannot load.

    They stand in for logits, from which they differ by a constant at each position.
    """
    model = g.state.model

    def log_probs() -> Tensor:
        hidden, _ = model.states(tokens, None, g.options.eval_mem_len)
        return model.vocabulary.log_probs(hidden[0])

    ours, weights = log_probs(), checkpoint.snapshot(model.state_dict())
    try:
        load_weights(model, exports.read_weights(folder, g.options), complete=True)
        return ours, log_probs()
    finally:
        model.load_state_dict(weights)
