"""A pretrained transformers model, with or without a LoRA adapter, as a LanguageModel."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Refusal
from ..interfaces import LanguageModel
from ..model.linear import is_hooked
from ..model.loss import linear_loss
from ..model.vocabulary import Logits, send
from ..optim.precision import autocast
from ..text.batches import IGNORE
from ..text.tokenizers import BaseTokenizer, Tokenizer
from . import adapters
from .base import Base
from .frozen import FrozenLinear
from .template import to_transformers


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
    vocabulary: Head
    context: int

    def __init__(self, o: Namespace, device: torch.device, has_new_tokens: bool) -> None:
        super().__init__()
        self.base = Base(o)
        self.base_digest = self.base.digest
        self.device = device
        self.merges = bool(o.relora_steps)
        net = self.net = self.base.load()
        self.context = getattr(net.config, "max_position_embeddings", None) or o.tgt_len
        if max(o.tgt_len, o.eval_tgt_len) > self.context and o.generate is None:
            raise Refusal(f"{o.base_model} reads {self.context} tokens at most. Lower --sequence_len to that.")
        if o.gradient_checkpointing:
            net.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        self.lora = adapters.inject(net, o, has_new_tokens) if o.adapter else None
        self.adapted = adapters.layers(net)
        self.exact: dict[str, Tensor] = {}  # for ReLoRA: the float32 weights behind the coarser live ones
        if o.adapter and (form := _frozen_form(o)):
            self.shrink(form, torch.device("cpu") if o.relora_cpu_offload else device)
        net.to(device, torch.float32)
        self.vocabulary = Head(net.get_output_embeddings(), o.autograd)
        self.check_assumptions(o)
        self.train()

    @property
    def network(self) -> nn.Module:
        return self.net

    def shrink(self, form: str | torch.dtype, exact_on: torch.device) -> None:
        """Replace the frozen linear layers, one at a time, so that the whole model is never on the device."""
        for name in [name for name, module in self.net.named_modules() if adapters.is_linear(module)]:
            old = self.net.get_submodule(name)
            owner = name.removesuffix(".base_layer")
            if not old.weight.requires_grad and old is not self.net.get_output_embeddings():
                weight = old.weight.T if adapters.is_transposed(old) else old.weight
                self.net.set_submodule(name, FrozenLinear(weight, old.bias, form, self.device))
                if self.merges and owner in self.adapted:
                    self.exact[owner] = old.weight.detach().to(exact_on, torch.float32, copy=True)

    @torch.no_grad()
    def check_assumptions(self, o: Namespace) -> None:
        """Some architectures scale or cap their logits, or attend across a restart of the positions."""
        self.eval()
        tokens = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4]]) % o.vocab_size
        positions = torch.tensor([[0, 1, 0, 1]] * 2)
        with autocast(o, self.device):
            h, _ = self.states(tokens, None, 0, positions)
            theirs = self.net(tokens.to(self.device), position_ids=positions.to(self.device), use_cache=False).logits
            if not torch.allclose(self.vocabulary.linear(h).float(), theirs.float(), atol=1e-3):
                raise Refusal(f"{o.base_model} alters its logits after the output layer. Choose a Llama-type model.")
        if o.sample_packing and (h[0, 2:] - h[1, 2:]).norm() > 0.01 * h[0, 2:].norm():
            raise Refusal(f"{o.base_model} cannot keep packed samples apart. Add --no_sample_packing.")

    def states(
        self, tokens: Tensor, mems: None, mem_len: int | None, positions: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """Hidden states [B, T, D], and no memory. transformers stops attention where the positions restart."""
        positions = None if positions is None else send(positions, self.device)
        return self.net.base_model(send(tokens, self.device), position_ids=positions, use_cache=False)[0], None

    def forward(
        self, tokens: Tensor, targets: Tensor, mems: None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """The summed loss. Logits are computed only where there is a target."""
        h, _ = self.states(tokens, mems, 0, positions)
        where = (targets != IGNORE).flatten().nonzero()[:, 0]
        h = h.flatten(0, 1).index_select(0, send(where, self.device))
        return self.vocabulary.loss(h, targets.flatten()[where]), None

    def reader(self, window: int) -> Callable[[list[int]], Tensor]:
        """As TransformerXL's, but as far back as the model can see. When that is full, its last half is read anew."""
        text: list[int] = []
        body, cache = self.net.base_model, None
        key = "cache" if "cache" in inspect.signature(body.forward).parameters else "past_key_values"  # by version

        def read(ids: list[int]) -> Tensor:
            nonlocal text, cache
            text += ids
            if len(text) > self.context:
                text = ids = text[-(self.context // 2) :]
                cache = None
            h, cache = body(torch.tensor([ids], device=self.device), use_cache=True, **{key: cache})[:2]
            return self.vocabulary.log_probs(h[:, -1])[0]

        return read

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
        self.base.check(saved.get("base"))
        merged = {name: saved["model"][f"{name}.weight"] for name in self.adapted if f"{name}.weight" in saved["model"]}
        if merged and not self.merges:
            coarse = [name for name in merged if isinstance(self.adapted[name].base_layer, FrozenLinear)]
            self.merges = True
            self.exact = {name: merged[name].clone() for name in coarse}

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

    def write_adapter(self, folder: Path) -> None:
        adapters.write(self.net, self.lora, folder)

    def write_merged(self, folder: Path, tokenizer: BaseTokenizer) -> None:
        changed = {name: tensor for name, tensor in self.state_dict().items() if ".lora_" not in name}
        updates = {f"{name}.weight": adapters.update(layer) for name, layer in self.adapted.items()}
        self.base.write_with(changed, updates, folder, tokenizer.stops)
        to_transformers(tokenizer.about).save_pretrained(folder)


def _frozen_form(o: Namespace) -> str | torch.dtype | None:
    """What frozen linear layers are kept as, if not as float32."""
    if o.load_in_8bit:
        return "int8"
    if o.load_in_4bit:
        return "nf4"
    if o.fp16:
        return torch.float16
    return torch.bfloat16 if o.bf16 else None
