"""From the options to the data and the model. Only this file chooses among their kinds.

What plain text and Transformer-XL do not need is imported where it is chosen.
"""

import functools
import json
import os
from argparse import Namespace
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load
from torch import Tensor

from .config.checks import family
from .config.code import is_code
from .config.inheritance import sources_of
from .config.options import only_uses_model
from .errors import Refusal, log
from .model.blank import empty_as_nan
from .model.config import XLConfig
from .model.interface import LanguageModel
from .model.xl import TransformerXL
from .text.corpus import corpus_of, files_to_read, tokenizer_of_ids
from .text.interface import Data
from .text.tokenizers import Bytes, Ids, Tokenizer


def build_model(o: Namespace, device: torch.device, tokenizer: Tokenizer) -> LanguageModel:
    """Initialised on the CPU, so that a seed gives the same weights on every device."""
    model: LanguageModel
    if tokenizer.kind == "pretrained":
        return _pretrained(o, device, tokenizer)
    if family(o) == "file":
        from .model.user import UserModel, build_network

        model = UserModel(build_network(o), o)
    elif family(o) == "transformers":
        from .finetune.untrained import Untrained

        model = Untrained(o)
    else:
        with empty_as_nan():
            model = TransformerXL(XLConfig.from_options(o))
        if any(isinstance(module, torch.nn.RNNBase) for module in model.modules()):  # from an edit
            from .model.rnn import mend_rnns

            mend_rnns(model, o)
    model.to(device)
    if model.gets_targets:
        from .model.objective import examine

        with nullcontext() if o.check_model else suppress(Refusal):
            examine(cast(Any, model), o, device)
    if o.compile:
        for block in model.blocks():  # those that are alike share one compilation
            block.compile(dynamic=False, options={"deterministic": o.deterministic})  # no kernel is chosen by timing
    return model


def _pretrained(o: Namespace, device: torch.device, tokenizer: Any) -> LanguageModel:
    if o.legacy_layers:
        from .stored.layers import WithLegacyLayers

        return WithLegacyLayers(o, device, tokenizer)
    from .finetune.pretrained import Pretrained

    return Pretrained(o, device, tokenizer)


def read_export(folder: Path, o: Namespace) -> dict[str, Tensor]:
    """The weights that a model's export() wrote."""
    if family(o) == "transformers":
        from .finetune.untrained import read_weights

        return read_weights(folder)
    return load((folder / "model.safetensors").read_bytes())  # load_file takes only names in UTF-8


def read_adapter(folder: Path) -> dict[str, Any]:
    """A peft adapter, in the form of a checkpoint."""
    from .finetune import peft_folder

    return peft_folder.read(folder)


def pin_downloads(o: Namespace, args: Namespace) -> None:
    """A branch on the hub may move, so note the commits of the base model and the datasets in `o`."""
    if o.base_model and not (o.compare or o.plot):
        from . import hub
        from .finetune.base import fit_context
        from .finetune.conversations import at_commit

        if o.relora_steps and not only_uses_model(o):
            hub.check_name(o.logdir or "", "--relora_steps")
        _, o.model_revision = hub.download(o)
        if args.tgt_len is None:
            fit_context(o, eval_too=args.eval_tgt_len is None)
        reads_data = not (o.export or o.merge_lora) and o.generate is None
        if o.datasets and reads_data:
            o.datasets = [at_commit(entry) for entry in o.datasets]


def tokenizer_from_state(saved: dict[str, Any]) -> Tokenizer:
    """The inverse of a tokenizer's state_dict()."""
    kind, data = saved["kind"], saved["data"].encode("latin-1")
    if kind in ("byte", "ids"):
        return Bytes() if kind == "byte" else Ids(data)
    if kind == "pretrained":
        from .finetune.template import BaseTokenizer

        return BaseTokenizer(data)
    from .text.vocabularies import HubTokenizer, Pieces, Words

    return {"word": Words, "sentencepiece": Pieces, "huggingface": HubTokenizer}[kind](data)


def base_tokenizer(o: Namespace, saved: Tokenizer | None) -> Tokenizer:
    """The tokenizer and the chat template of --base_model."""
    from .finetune.template import BaseTokenizer, describe

    before = saved.about if isinstance(saved, BaseTokenizer) else None
    about = describe(o, before, opens_documents=o.reader_version != 1)
    return BaseTokenizer(json.dumps(about, sort_keys=True).encode())


def load_data(
    o: Namespace, tokenizer: Tokenizer | None = None, to_score: bool = False, run: dict[str, Any] | None = None
) -> Data:
    """`tokenizer` overrides the options' one. With to_score, a corpus without splits is all validation text.

    `run` has the "options" and the "data" of the run that is resumed or evaluated.
    """
    if run and run.get("names_no_data") and not sources_of(vars(o)):
        raise Refusal("an export or an adapter does not say what it was trained on. Name the text with --data.")
    if o.base_model:
        tokenizer = base_tokenizer(o, tokenizer)
    elif tokenizer and o.parse_special_tokens:
        tokenizer = tokenizer.parsing_special_tokens()
    if is_code(o.data):
        from .text.task import Task

        task = Task(o, tokenizer or tokenizer_of_ids(o))
        if o.eval and run and run.get("data", {}).get("splits") != task.identity()["splits"]:
            log.info("this task, with these --data_args, is not the data that the model was trained on")
        return task
    trained_on = sources_of(run["options"]) if run and o.eval else set()
    read = functools.partial(_read, o, tokenizer, trained_on)
    try:
        if run and run.get("data"):
            from .text.resuming import to_evaluate, to_resume

            data = to_evaluate(read, run["data"], to_score) if o.eval else to_resume(read, run["data"])
        else:
            data = read(None, to_score)
    except OSError as error:
        remedy = "Check permissions, or give a --cache_dir with room"
        raise Refusal(f"cannot prepare the data: {error}. {remedy}.") from None
    if o.max_epoch_batches:
        from .text.short_epochs import ShortEpochs

        return cast(Data, ShortEpochs(data))
    return data


def _read(
    o: Namespace, tokenizer: Tokenizer | None, trained_on: set[str], listed: dict[str, str] | None, to_score: bool
) -> Data:
    """`listed` is as for files_to_read(). Chats are listed by data set, so their files are chosen again."""
    load_chats = functools.partial(_chats, tokenizer, listed is not None)
    if o.mix:
        from .text.mix_sources import load_mix

        # --eval scores all of a new source, but only the held-out part of one that the run was trained on.
        scored = [path for path in o.mix if to_score and os.path.abspath(path) not in trained_on]
        return load_mix(o, tokenizer, scored, listed, load_chats)
    if o.datasets and o.base_model:
        return load_chats(o, to_score)
    if o.reader_version == 1:
        from .stored import reader1

        return corpus_of(reader1.files_to_read(o, listed), o, tokenizer, to_score)
    return corpus_of(files_to_read(o, listed), o, tokenizer, to_score)


def _chats(tokenizer: Any, is_resume: bool, o: Namespace, to_score: bool) -> Any:
    from .finetune import chats, conversations, samples

    if o.reader_version == 1:
        from .stored import chats1

        return chats.load_chats(o, tokenizer, to_score, chats1.read_files, chats1.tokenize)
    read_files = functools.partial(conversations.read_files, is_resume=is_resume)
    return chats.load_chats(o, tokenizer, to_score, read_files, samples.tokenize)
