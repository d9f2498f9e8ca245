"""A pretrained transformers model, with or without a LoRA adapter, as a LanguageModel."""

import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Refusal, located
from ..interfaces import LanguageModel
from ..model.linear import is_hooked
from ..model.loss import linear_loss
from ..model.vocabulary import Logits, send
from ..optim.precision import autocast
from ..text.batches import IGNORE, Batch
from ..text.tokenizers import BaseTokenizer, Tokenizer
from . import adapters, merged, own_forward, peft_folder
from .architecture import Architecture, body_of, examine
from .base import Base, context_of, load_folder
from .frozen import FrozenLinear
from .layer_choice import is_linear, is_transposed, towers
from .packing import samples_in

log = logging.getLogger("samebits")


class Head(Logits):
    """The model's output layer, with the methods of Vocabulary."""

    def __init__(self, linear: nn.Linear, autograd: bool) -> None:
        self.linear = linear
        self.autograd = autograd

    def loss(self, h: Tensor, targets: Tensor) -> Tensor:
        if is_hooked(self.linear):  # linear_loss only reads the layer's weights
            return super().loss(self.linear(h), targets)
        return linear_loss(h, self.linear.weight, self.linear.bias, send(targets, h.device), self.autograd)

    def log_probs(self, h: Tensor) -> Tensor:
        return super().log_probs(self.linear(h))


class Pretrained(LanguageModel):
    vocabulary: Logits  # a Head, unless the model's own forward must compute the logits
    architecture: Architecture
    context: int

    def __init__(self, o: Namespace, device: torch.device, has_new_tokens: bool) -> None:
        super().__init__()
        self.base = Base(o)
        self.base_digest = self.base.digest
        self.device = device
        self.merges = bool(o.relora_steps)
        net = self.net = self.base.load()
        self.context = context_of(net.config) or o.tgt_len
        if max(o.tgt_len, o.eval_tgt_len) > self.context and o.generate is None:
            raise Refusal(f"{o.base_model} reads {self.context} tokens at most. Lower --sequence_len to that.")
        if o.gradient_checkpointing and not net.supports_gradient_checkpointing:
            raise Refusal(f"--gradient_checkpointing: {o.base_model} does not offer it. Leave it out.")
        if o.gradient_checkpointing:
            net.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        if not getattr(o, "legacy_layers", False):
            for module in towers(net):
                module.requires_grad_(False)  # or weight decay would wear it down
        self.lora = adapters.inject(net, o, has_new_tokens) if o.adapter else None
        self.adapted = adapters.layers(net)
        self.exact: dict[str, Tensor] = {}  # for ReLoRA: the float32 weights behind the coarser live ones
        if o.adapter and (form := _frozen_form(o)):
            self.shrink(form, torch.device("cpu") if o.relora_cpu_offload else device)
        net.to(device, torch.float32)
        self.check_assumptions(o)
        if self.architecture.has_plain_head and not self.architecture.extra_loss:
            self.vocabulary = Head(net.get_output_embeddings(), o.autograd)
        self.train()

    @property
    def network(self) -> nn.Module:
        return self.net

    def shrink(self, form: str | torch.dtype, exact_on: torch.device) -> None:
        """Replace the frozen linear layers, one at a time, so that the whole model is never on the device."""
        for name in [name for name, module in self.net.named_modules() if is_linear(module)]:
            old = self.net.get_submodule(name)
            owner = name.removesuffix(".base_layer")
            if not old.weight.requires_grad and old is not self.net.get_output_embeddings():
                weight = old.weight.T if is_transposed(old) else old.weight
                self.net.set_submodule(name, FrozenLinear(weight, old.bias, form, self.device))
                if self.merges and owner in self.adapted:
                    self.exact[owner] = old.weight.detach().to(exact_on, torch.float32, copy=True)

    def check_assumptions(self, o: Namespace) -> None:
        """Find out which of our shortcuts give this model's own results."""
        self.eval()
        tokens = torch.tensor([[1, 2, 3, 4]]).remainder(o.vocab_size).to(self.device)
        try:
            with autocast(o, self.device):
                self.architecture = examine(self.net, tokens, max(o.tgt_len, o.eval_tgt_len))
        except Exception as error:  # each model has its own
            raise Refusal(
                f"{o.base_model} fails on plain text: {located(error)}. Name a causal language model."
            ) from error

    def _on_device(self, tokens: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """transformers stops attention where the positions restart. A model that cannot is given none."""
        has_positions = positions is not None and self.architecture.takes_packed_rows
        return send(tokens, self.device), send(positions, self.device) if has_positions else None  # type: ignore[arg-type]

    def _samples_apart(self, targets: Tensor, positions: Tensor | None) -> list[tuple[slice, slice]]:
        """The samples, if each needs a forward pass of its own, because its neighbours or padding would affect it."""
        if positions is None:
            return []
        is_packed = bool((positions[:, 1:] == 0).any())
        is_long = int(positions.max()) >= self.architecture.short_length
        needs_own_passes = is_long or (is_packed and not self.architecture.takes_packed_rows)
        return samples_in(targets, positions) if needs_own_passes else []

    def states(
        self, tokens: Tensor, mems: None, mem_len: int | None, positions: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """Hidden states [B, T, D] for a Head, or else logits. There is no memory."""
        tokens, positions = self._on_device(tokens, positions)
        arguments = {} if positions is None else {"position_ids": positions}
        if isinstance(self.vocabulary, Head):
            return body_of(self.net)(tokens, use_cache=False, **arguments)[0], None
        return self.net(tokens, use_cache=False, **arguments).logits, None

    def states_to_score(self, batch: Batch, mems: None, mem_len: int | None) -> tuple[Tensor, None]:
        samples = self._samples_apart(batch.targets, *batch.layout) if batch.layout else []
        if not samples:
            return super().states_to_score(batch, mems, mem_len)
        parts = [self.states(batch.inputs[sample], None, mem_len)[0] for sample in samples]
        h = parts[0].new_zeros(*batch.inputs.shape, parts[0].size(-1))
        for sample, part in zip(samples, parts, strict=True):
            h[sample] = part
        return h, None

    def forward(
        self, tokens: Tensor, targets: Tensor, mems: None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """The summed loss."""
        samples = self._samples_apart(targets, positions)
        if not samples:
            return self._loss(tokens, targets, positions, share=1.0), None
        counts = [int((targets[sample] != IGNORE).sum()) for sample in samples]
        shares = [count / sum(counts) for count in counts]
        losses = [self._loss(tokens[at], targets[at], None, share) for at, share in zip(samples, shares, strict=True)]
        return torch.stack(losses).sum(), None

    def _loss(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, share: float) -> Tensor:
        """Of one pass, which has this share of the micro-batch. Logits are computed only where they count."""
        where = (targets != IGNORE).flatten().nonzero()[:, 0]
        if isinstance(self.vocabulary, Head):
            h, _ = self.states(tokens, None, 0, positions)
            h = h.flatten(0, 1).index_select(0, send(where, self.device))
            return self.vocabulary.loss(h, targets.flatten()[where])

        name = self.architecture.extra_loss
        places = _unpadded(targets, positions) if name else where
        inputs = self._on_device(tokens, positions)
        logits, extra = own_forward.logits_at(self.net, *inputs, send(places, self.device), with_extra_loss=bool(name))
        if name and extra is not None:
            self.add_loss(name, share * extra)
            logits = logits.index_select(0, send(torch.searchsorted(places, where), self.device))
        return self.vocabulary.loss(logits, targets.flatten()[where])

    def reader(self, window: int) -> Callable[[list[int]], Tensor]:
        """As TransformerXL's, but as far back as the model can see."""
        return own_forward.reader(self.net, self.context, self.architecture.short_length, self.device)

    def exact_weight(self, name: str) -> Tensor:
        return self.exact[name] if name in self.exact else self.adapted[name].base_layer.weight.detach()

    def requantise(self) -> None:
        for name, weight in self.exact.items():
            self.adapted[name].base_layer.store(weight.T if self.adapted[name].fan_in_fan_out else weight)

    def merge(self) -> None:
        """Add the adapter to the base, and start a new one. It adds in float32, so no rounding builds up."""
        for name, layer in self.adapted.items():
            weight = self.exact_weight(name)
            weight += adapters.update(layer).to(weight.device)
            adapters.redraw(layer)
        self.requantise()

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """What may differ from the base, under the base's names: trained tensors, and those that ReLoRA merges into."""
        trained = {adapters.plain_name(name): p.detach() for name, p in self.net.named_parameters() if p.requires_grad}
        return trained | {f"{name}.weight": self.exact_weight(name) for name in self.adapted if self.merges}

    def expect(self, saved: dict[str, Any]) -> None:
        """Before loading a checkpoint: it must be of this base, and its merges stay even if ReLoRA is now off."""
        if saved.get("is_adapter"):  # which has no hash of its base
            saved["model"] = peft_folder.fitted(saved["model"], self.net, list(self.state_dict()))
        else:
            self.base.check(saved.get("base"))
            self._add_unsaved_adapters(saved["model"])
        merges = {name: saved["model"][f"{name}.weight"] for name in self.adapted if f"{name}.weight" in saved["model"]}
        if merges and not self.merges:
            coarse = [name for name in merges if isinstance(self.adapted[name].base_layer, FrozenLinear)]
            self.merges = True
            self.exact = {name: merges[name].clone() for name in coarse}

    def _add_unsaved_adapters(self, weights: dict[str, Tensor]) -> None:
        """Commit 40c133e saved both adapters of fused experts under one name, so its checkpoints lack the inner one."""
        lost = {name: x for name, x in self.state_dict().items() if ".base_layer.lora_" in name and name not in weights}
        if lost:
            log.warning("the checkpoint lacks one of the two adapters of each layer's experts, so those start anew")
            weights |= lost

    def load_state_dict(self, weights: dict[str, Tensor], strict: bool) -> None:  # type: ignore[override]
        own = self.state_dict()
        for name, weight in weights.items():
            own[name].copy_(weight)
        self.requantise()

    def export(self, folder: Path, tokenizer: Tokenizer) -> None:
        assert isinstance(tokenizer, BaseTokenizer)
        self.write_merged(folder, tokenizer)
        if self.lora and not self.merges:  # after a merge, the adapter no longer fits the base
            self.write_adapter(folder / "adapter")
            peft_folder.write_settings(folder / "adapter", self.base.options, tokenizer)

    def write_adapter(self, folder: Path) -> None:
        adapters.write(self.net, self.lora, folder)

    def write_merged(self, folder: Path, tokenizer: BaseTokenizer) -> None:
        changed = {name: tensor for name, tensor in self.state_dict().items() if ".lora_" not in name}
        has_new_eos = "eos_token" in (self.base.options.special_tokens or {})  # which then ends each document
        stops = (*tokenizer.stops, *tokenizer.about.get("stops", ()))
        if has_new_eos:
            stops += (tokenizer.separator,)
        self.base.write_with(changed, adapters.updates(self.net), folder, stops)
        merged.update_tokenizer(tokenizer, folder, self.base.options)

    @torch.no_grad()
    def logits_here_and_in(self, export: Path, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The second as plain transformers computes them, from the exported weights, in float32."""
        exported = load_folder(export, self.base.options, torch.float32)
        return self.net(tokens.to(self.device), use_cache=False).logits.cpu(), exported(tokens, use_cache=False).logits


def _unpadded(targets: Tensor, positions: Tensor | None) -> Tensor:
    """The places of the flattened batch that are no padding. If all are, it has no weight, and any will do."""
    places = torch.arange(targets.numel()).view_as(targets)
    samples = [] if positions is None else samples_in(targets, positions)
    return torch.cat([places[sample].flatten() for sample in samples]) if samples else places.flatten()


def _frozen_form(o: Namespace) -> str | torch.dtype | None:
    """What frozen linear layers are kept as, if not as float32."""
    if o.load_in_8bit:
        return "int8"
    if o.load_in_4bit:
        return "nf4"
    if o.fp16:
        return torch.float16
    return torch.bfloat16 if o.bf16 else None
