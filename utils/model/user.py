"""Any nn.Module from tokens to logits, as a LanguageModel. docs/own.md has the contract."""

import functools
import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import user_code
from ..config.code import is_code
from ..config.flags import FLAGS, SIZES
from ..errors import Refusal, log
from ..text.batches import IGNORE, Batch
from . import contract
from .interface import OF_A_STEP, LanguageModel, Mems, Scored, map_mems
from .recompute import mend_transformers, recomputed
from .rnn import mend_rnns
from .vocabulary import send

_LISTS = nn.ModuleList | nn.ModuleDict
_LAYERS = nn.Linear | nn.Conv1d | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase
_OF_AN_EVALUATION = "targets", "perplexity", "bits_per_byte", "cross_entropy", "top1", "top5", "parts"  # in the log


def build_network(o: Namespace) -> nn.Module:
    """NAME(vocab_size=V, **model_args), with the shape flags that it asks for."""
    arguments = o.model_args or {}
    if "vocab_size" in arguments:
        raise Refusal("--model_args: vocab_size comes from the tokenizer. Leave it out.")
    if o.model == "gpt":
        from .gpt import GPT

        o.objects["model"] = GPT
    make = user_code.find(o, "model")
    parameters = inspect.signature(make).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        # --init_from passes on an earlier run's arguments, so `null` removes one that the code no longer takes.
        arguments = {key: value for key, value in arguments.items() if value is not None or key in parameters}
    required = [name for name, each in parameters.items() if each.default is each.empty]
    remedy = (
        "Check it, its flags and --model_args, where `{name: null}` takes back an inherited argument. "
        "If it takes a config, name a function of vocab_size that makes both"
    )
    net = user_code.call(o, "model", remedy, vocab_size=o.vocab_size, **_sizes(required, arguments, o), **arguments)
    if not isinstance(net, nn.Module):
        raise Refusal(f"--model: {o.model} returns a {type(net).__name__}. Return a torch.nn.Module.")
    return net


def _sizes(required: list[str], arguments: dict[str, Any], o: Namespace) -> dict[str, Any]:
    """A flag goes to the parameter of its name, if nothing else gives that a value."""
    taken = [name for name in SIZES if name in required and name not in arguments]
    if idle := [f"--{name}" for name in SIZES if name not in taken and getattr(o, name) != FLAGS[name].default]:
        raise Refusal(
            f"{', '.join(idle)}: --model={o.model} does not read that; give its settings in --model_args. A flag "
            "reaches a parameter of its name only if that has no default, and is not in --model_args."
        )
    sizes = {name: getattr(o, name) for name in SIZES}
    sizes |= {name: value for name, value in arguments.items() if name in SIZES and isinstance(value, int) and value}
    sizes["d_head"] = sizes["d_head"] or max(1, sizes["d_model"] // sizes["n_head"])
    sizes["d_inner"] = sizes["d_inner"] or 4 * sizes["d_model"]
    return {name: sizes[name] for name in taken}


class UserModel(LanguageModel):
    def __init__(self, net: nn.Module, o: Namespace) -> None:
        super().__init__()
        self.net = net
        self._options = o
        self._takes = set(inspect.signature(net.forward).parameters)
        self.gets_targets = "targets" in self._takes and o.pass_targets
        self._has_memory = "mems" in self._takes and o.mem_len != 0
        self._warn_once = functools.cache(log.warning)
        _check_parameters(net)
        self._always_in_eval = _frozen_in_eval(net) if o.keep_eval_mode else []
        mend_rnns(net, o)
        if o.gradient_checkpointing:
            self.checkpoint_blocks()
            mend_transformers(net, is_pretrained=False)
        self.train()

    @property
    def network(self) -> nn.Module:
        return self.net

    def train(self, mode: bool = True) -> "UserModel":
        super().train(mode)
        for module in self._always_in_eval:
            module.eval()
        return self

    def forward(self, tokens: Tensor, targets: Tensor, mems: Mems = None) -> tuple[Tensor, Mems]:
        logits, mems, means = self._scored(tokens, targets, mems, None)
        own_loss = means.pop("loss", None)
        for name, mean in means.items():
            self.add_loss(name, mean.detach())  # without a gradient, it is only logged
        if own_loss is not None:
            return own_loss * int((targets != IGNORE).sum()), mems
        return self.vocabulary.loss(logits.flatten(0, 1), targets.flatten()), mems

    def states(self, tokens: Tensor, mems: Mems, mem_len: int | None) -> tuple[Tensor, Mems]:
        return self._scored(tokens, None, mems, mem_len)[:2]

    def states_to_score(self, batch: Batch, mems: Mems, mem_len: int | None) -> Scored:
        return self._scored(batch.inputs, batch.targets, mems, mem_len)

    def _scored(self, tokens: Tensor, targets: Tensor | None, mems: Mems, mem_len: int | None) -> Scored:
        """A prompt, or the end of a text, may be shorter than the model takes. Then it is padded on the right."""
        o, T = self._options, tokens.size(1)
        try:
            output = self.run(tokens, targets, mems)
        except Exception:
            padding = 0, (o.tgt_len if o.tgt_len >= T else o.eval_tgt_len) - T
            if padding[1] <= 0:
                raise
            targets = None if targets is None else F.pad(targets, padding, value=IGNORE)
            logits, _, means = self._scored(F.pad(tokens, padding), targets, mems, mem_len)
            return Scored(logits[:, :T], None, means)

        output = dict(output) if isinstance(output, Mapping) else {"logits": output}
        logits, shape = output.pop("logits", None), [*tokens.shape, o.vocab_size]
        if not (isinstance(logits, Tensor) and list(logits.shape) == shape and logits.is_floating_point()):
            raise _wrong("logits are", logits, f"[rows, tokens, vocab_size] = {shape}, or a dict with that as `logits`")
        if self.gets_targets and targets is not None and (targets == IGNORE).all():  # a mean over none is nan
            output |= dict.fromkeys(("loss", "losses", "metrics"))
        means = self._take_means(output, logits.device)
        mems = output.pop("mems", None) if "mems" in self._takes else None
        mems = map_mems(lambda mem: _carried(mem, len(tokens)), mems)
        for name in output:
            self._warn_once(f"the model's `{name}` is not used: only logits, loss, losses, metrics and mems are")
        keeps_memory = self._has_memory and mem_len != 0
        return Scored(logits, mems if keeps_memory else None, means)

    def _take_means(self, output: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
        """Its extra losses go to add_loss(). Returns its metrics, and its own "loss"."""
        losses, means = _pop_dict(output, "losses"), {}
        for name, value in losses.items():
            self.add_loss(name, _mean(value, f"loss {name!r}"))
        for name, value in _pop_dict(output, "metrics").items():
            if name in (*OF_A_STEP, *_OF_AN_EVALUATION, *losses):
                raise Refusal(f"a metric cannot be called {name!r}, because the log uses that name. Choose another.")
            value = torch.tensor(value) if isinstance(value, Real) else value
            means[name] = _mean(value, f"metric {name!r}").to(device)
        loss = output.pop("loss", None)
        if loss is not None and self.gets_targets:
            means["loss"] = _mean(loss, "loss")
        elif loss is not None and self._options.pass_targets:
            raise Refusal("the model returns a `loss`. To train on that, write forward(self, tokens, targets=None).")
        return means

    def run(self, tokens: Tensor, targets: Tensor | None, mems: Mems) -> Any:
        arguments = {"mems": mems} if "mems" in self._takes else {}
        if self.gets_targets:
            arguments["targets"] = None if targets is None else self.on_device(targets)
        return self.net(self.on_device(tokens), **arguments)

    def on_device(self, ids: Tensor) -> Tensor:
        return send(ids.contiguous(), next(self.net.parameters()).device)

    def describe(self) -> None:
        if self.has_own_loss:
            unscored = "" if self.predicts_targets else ". Its logits can see the targets, so it has no perplexity"
            log.info(f"the model's own `loss` takes the place of cross-entropy{unscored}")
        elif is_code(self._options.model) and len(self._takes - {"mems"}) > 1:
            log.info("the loss is cross-entropy. Another needs a parameter `targets`, and a dict with `loss`")

    def fit_memory(self, mems: Mems) -> Mems:
        return mems if self._has_memory else None

    def blocks(self) -> list[nn.Module]:
        """Whatever their names: the largest modules with matrices that hold neither an embedding nor the output's."""
        tables = {module.weight for module in self.net.modules() if isinstance(module, nn.Embedding)}
        found = _blocks_in(self.net, outside={*tables, self._output_weight()})
        return list(dict.fromkeys(found))  # a shared layer once

    def embeddings(self) -> set[nn.Parameter]:
        output: Any = None
        with suppress(Refusal):  # a model that needs --no_check_model
            output = self._output_weight()
        heads = [layer for layer in self.net.modules() if isinstance(layer, nn.Linear) and layer.weight is output]
        return super().embeddings() | {output, *(p for head in heads for p in head.parameters())}

    def _output_weight(self) -> Any:
        """The matrix nearest to the logits in autograd's graph that has a row for each token, or more for padding."""
        for node in contract.graph(self, self._options):
            p = getattr(node, "variable", None)
            if p is not None and p.dim() > 1 and max(p.shape) >= self._options.vocab_size:
                return p
        return None

    def checkpoint_blocks(self) -> None:
        if not (blocks := self.blocks()):
            raise Refusal("--gradient_checkpointing: the model has no layer to recompute. Leave it out.")
        for block in blocks:
            block.forward = functools.partial(recomputed, block, block.forward)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under the user's own names, so that their class loads a checkpoint's or an export's weights as they are."""
        return self.net.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.net.load_state_dict(*args, **kwargs)


def _wrong(subject: str, value: Any, wanted: str) -> Refusal:
    found = "missing" if value is None else f"a {type(value).__name__}"
    if isinstance(value, Tensor):
        found = f"{list(value.shape)} of {value.dtype}"
    return Refusal(f"the model's {subject} {found}. Return {wanted}.")


def _mean(value: Any, name: str) -> Tensor:
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise _wrong(f"{name} is", value, "the mean, as a tensor with one number")
    return value.float().reshape(())


def _pop_dict(output: dict[str, Any], key: str) -> Mapping[str, Any]:
    value = output.pop(key, None)
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise _wrong(f"{key} are", value, "them as a dict of name -> mean")
    return value or {}


def _carried(mem: Any, rows: int) -> Tensor:
    """A copy laid out as a checkpoint will return it, because rounding can depend on the layout."""
    if not (isinstance(mem, Tensor) and mem.dim() > 1 and mem.size(1) == rows):
        wanted = "tensors with the rows on dimension 1, as an LSTM does: mem[None] makes one of [rows, ...]"
        raise _wrong(f"mems for {rows} row(s) hold", mem, wanted)
    return mem.detach().clone(memory_format=torch.contiguous_format)


def _check_parameters(net: nn.Module) -> None:
    if not any(p.requires_grad for p in net.parameters()):
        raise Refusal("the model has no parameter to train. Keep its layers in attributes or in an nn.ModuleList.")
    for name, module in net.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise Refusal(f"the model's {name} is lazy, so the optimizer cannot know its size. Give it its sizes.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refusal(f"the model's {name} has sparse gradients, which cannot be clipped. Leave out sparse=True.")


def _frozen_in_eval(net: nn.Module) -> list[nn.Module]:
    """Such as a teacher. Not the dropout of a pretrained model that is to be trained, which is loaded in eval() too."""
    found = []
    for parent in net.modules():
        for module in parent.children():
            trained = [p.requires_grad for p in module.parameters()]
            if not module.training and not any(trained) and (trained or parent.training):
                found.append(module)
    return found


def _blocks_in(parent: nn.Module, outside: set[Any]) -> Iterator[nn.Module]:
    """Go down through lists of layers, and through modules that hold a parameter which is `outside` all blocks."""
    is_listed = isinstance(parent, _LISTS | nn.Sequential)
    for child in parent.children():
        is_list = isinstance(child, _LISTS) or (isinstance(child, nn.Sequential) and not is_listed)
        has_layer = any(isinstance(module, _LAYERS) for module in child.modules())
        has_matrix = any(p.dim() > 1 for p in child.parameters())
        if is_list or not outside.isdisjoint(child.parameters()):
            yield from _blocks_in(child, outside)
        elif has_layer or (is_listed and has_matrix):  # elsewhere, a bare matrix is a table of positions
            yield child
