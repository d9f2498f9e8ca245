"""A pretrained transformers model, with or without a LoRA adapter, as a LanguageModel."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import hub
from ..config.options import only_uses_model
from ..errors import Refusal, log
from ..model import loss as losses
from ..model.interface import Attach, LanguageModel, Scored, autocast
from ..model.linear import is_hooked
from ..model.recompute import mend_transformers
from ..model.vocabulary import Logits, send
from ..text.batches import IGNORE, Batch
from ..text.tokenizers import Tokenizer
from . import adapters, base, merged, peft_folder
from .architecture import Architecture, body_of, logits_at, towers
from .frozen import FrozenLinear
from .packing import samples_in
from .template import BaseTokenizer


class Head(Logits):
    """Turns hidden states into losses through the model's output layer, without holding all the logits."""

    def __init__(self, linear: nn.Linear, o: Namespace) -> None:
        self.linear, self.options = linear, o

    def loss(self, h: Tensor, targets: Tensor) -> Tensor:
        if is_hooked(self.linear):  # the losses below read the layer's weights, so no hook would fire
            return super().loss(self.linear(h), targets)
        return losses.chosen_loss(h, self.linear.weight, self.linear.bias, send(targets, h.device), self.options)

    def log_probs(self, h: Tensor) -> Tensor:
        return super().log_probs(self.linear(h))


class Pretrained(LanguageModel):
    vocabulary: Logits  # a Head, unless the model's own forward must compute the logits

    def __init__(self, o: Namespace, device: torch.device, tokenizer: BaseTokenizer) -> None:
        super().__init__()
        self._options, self.device, self.tokenizer = o, device, tokenizer
        self.source, _ = hub.download(o)
        self.base_digest = base.digest(self.source, o)
        self.merges = bool(o.relora_steps)  # whether adapters are merged into the base, which must then be saved too
        net = self.net = base.load(self.source, o)
        self.context: int = base.context_of(net.config) or o.tgt_len
        longest_row = max(o.tgt_len, o.eval_tgt_len)
        if longest_row > self.context and o.generate is None:
            raise Refusal(f"{o.base_model} reads {self.context} tokens at most. Lower --sequence_len to that.")
        if o.gradient_checkpointing:
            if not net.supports_gradient_checkpointing:
                raise Refusal(f"--gradient_checkpointing: {o.base_model} does not offer it. Leave it out.")
            net.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
            mend_transformers(net, is_pretrained=True)
        self.lora = self.choose_what_to_train(o)
        self.adapted = adapters.layers(net)
        self.exact: dict[str, Tensor] = {}  # for ReLoRA: float32 copies of the quantised or 16-bit weights
        if o.adapter and (o.load_in_8bit or o.load_in_4bit or o.fp16 or o.bf16):
            self._shrink(o)
        net.to(device, torch.float32).eval()

        tokens = torch.tensor([[1, 2, 3, 4]]).remainder(o.vocab_size).to(device)
        with hub.refusing(f"{o.base_model} fails on plain text", "Name a causal language model"), autocast(o, device):
            self.architecture = Architecture(net, tokens, longest_row)
        if self.architecture.has_plain_head and not self.architecture.extra_loss:
            self.vocabulary = Head(net.get_output_embeddings(), o)
        self.train()

    @property
    def network(self) -> nn.Module:
        return self.net

    def choose_what_to_train(self, o: Namespace) -> Any:
        """Freeze the rest. Returns the adapter's LoraConfig, if there is one."""
        for module in towers(self.net):
            module.requires_grad_(False)  # text gives it no gradient, but weight decay would shrink it
        if not o.adapter:
            return None
        has_new_tokens = bool(self.tokenizer.about["added"])  # with those, the output layer is trained anyway
        if self.tokenizer.about["chats"] and not (has_new_tokens or only_uses_model(o)):
            adapters.train_end_if_unlearnt(self.net, self.tokenizer.template.end, self.tokenizer.template.end_id, o)
        return adapters.inject(self.net, o, *adapters.choose_layers(self.net, o), has_new_tokens)

    def embeddings(self) -> set[nn.Parameter]:
        return super().embeddings() | set(self.net.get_output_embeddings().parameters())

    def describe(self) -> None:
        if self.lora:
            adapters.report_untouched(self.net, self.embeddings(), self._options)
        if not getattr(self.net.config.get_text_config(), "output_router_logits", True):
            log.info("the routers' load-balancing loss is off: --model_config='{output_router_logits: true}' adds it")

    def _shrink(self, o: Namespace) -> None:
        """Quantise the frozen linear layers, one at a time, so that the unquantised model is never on the device."""
        form: str | torch.dtype = torch.float16 if o.fp16 else torch.bfloat16
        if o.load_in_8bit or o.load_in_4bit:
            form = "int8" if o.load_in_8bit else "nf4"
        exact_on = "cpu" if o.relora_cpu_offload else self.device
        for name in [name for name, module in self.net.named_modules() if adapters.is_linear(module)]:
            old = self.net.get_submodule(name)
            if old.weight.requires_grad or old is self.net.get_output_embeddings():
                continue
            weight = old.weight.T if adapters.is_transposed(old) else old.weight
            self.net.set_submodule(name, FrozenLinear(weight, old.bias, form, self.device))
            owner = name.removesuffix(".base_layer")
            if self.merges and owner in self.adapted:
                self.exact[owner] = old.weight.detach().to(exact_on, torch.float32, copy=True)

    def _inputs(self, tokens: Tensor, positions: Tensor | None) -> dict[str, Any]:
        """transformers stops attention where the positions restart. A model that cannot do so is given none."""
        inputs = {"input_ids": send(tokens, self.device), "use_cache": False}
        if positions is not None and self.architecture.takes_packed_rows:
            inputs["position_ids"] = send(positions, self.device)
        return inputs

    def _samples_apart(self, targets: Tensor, positions: Tensor | None = None) -> list[tuple[slice, slice]]:
        """The samples, if neighbours or padding would affect them, so that each needs its own forward pass. Else []."""
        if positions is None:
            return []
        is_packed = bool((positions[:, 1:] == 0).any())
        is_long = int(positions.max()) >= self.architecture.rescales_above
        needs_own_passes = is_long or (is_packed and not self.architecture.takes_packed_rows)
        return samples_in(targets, positions) if needs_own_passes else []

    def states(self, tokens: Tensor, mems: None, mem_len: Any, positions: Tensor | None = None) -> tuple[Tensor, None]:
        """Hidden states [B, T, D] for a Head, or else logits. There is no memory."""
        if isinstance(self.vocabulary, Head):
            return body_of(self.net)(**self._inputs(tokens, positions))[0], None
        return self.net(**self._inputs(tokens, positions)).logits, None

    def states_to_score(self, batch: Batch, mems: None, mem_len: int | None) -> Scored:
        samples = self._samples_apart(batch.targets, *batch.layout)
        if not samples:
            return super().states_to_score(batch, mems, mem_len)
        parts = [self.states(batch.inputs[sample], None, mem_len)[0] for sample in samples]
        h = parts[0].new_zeros(*batch.inputs.shape, parts[0].size(-1))
        for sample, part in zip(samples, parts, strict=True):
            h[sample] = part
        return Scored(h, None, {})

    def forward(
        self, tokens: Tensor, targets: Tensor, mems: None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """The summed loss."""
        samples = self._samples_apart(targets, positions)
        if not samples:
            return self._loss(tokens, targets, positions, share=1.0), None
        sums = []
        for sample in samples:
            share = int((targets[sample] != IGNORE).sum()) / int((targets != IGNORE).sum())
            sums.append(self._loss(tokens[sample], targets[sample], None, share))
        return torch.stack(sums).sum(), None

    def _loss(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, share: float) -> Tensor:
        """The summed loss of one forward pass, which has this share of the micro-batch's targets."""
        at_targets = (targets != IGNORE).flatten().nonzero()[:, 0]  # no other token needs logits
        inputs = self._inputs(tokens, positions)
        if isinstance(self.vocabulary, Head):
            h = body_of(self.net)(**inputs)[0].flatten(0, 1).index_select(0, send(at_targets, self.device))
        elif name := self.architecture.extra_loss:
            indices = _unpadded(targets, positions)  # a router's loss covers the prompts too
            h, extra = logits_at(self.net, inputs, send(indices, self.device), with_extra_loss=True)
            self.add_loss(name, share * extra)
            h = h.index_select(0, send(torch.searchsorted(indices, at_targets), self.device))
        else:
            h, _ = logits_at(self.net, inputs, send(at_targets, self.device), with_extra_loss=False)
        return self.vocabulary.loss(h, targets.flatten()[at_targets])

    def reader(self, window: int) -> Callable[[list[int]], Tensor]:
        """Generation with the model's cache, whatever `window` is. A full context is cut to its last half."""
        text: list[int] = []
        cache = None
        accepted = inspect.signature(self.net.forward).parameters
        cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in accepted), None)
        arguments: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

        def read(ids: list[int]) -> Tensor:
            nonlocal text, cache
            if len(text) <= self.architecture.rescales_above < len(text) + len(ids):  # all positions change
                cache = None
            text += ids
            if len(text) > self.context:
                text = text[-(self.context // 2) :]
                cache = None
            unread = torch.tensor([text if cache is None else ids], device=self.device)
            past = {cache_name: cache} if cache_name else {}
            output = self.net(unread, use_cache=True, **arguments, **past)
            cache = output.get(cache_name)
            return output.logits[0, -1].float().log_softmax(-1)

        return read

    def exact_weight(self, name: str) -> Tensor:
        """An adapted layer's own weight, in float32 and without the adapter."""
        return self.exact[name] if name in self.exact else self.adapted[name].base_layer.weight.detach()

    def _requantise(self) -> None:
        for name, weight in self.exact.items():
            layer = self.adapted[name]
            layer.base_layer.store(weight.T if layer.fan_in_fan_out else weight)

    def restart(self, step: int, optimizer: Any, attach: Attach) -> None:
        """Add the adapter to the base, and start a new one. It adds in float32, so no rounding builds up."""
        ratio = self._options.relora_prune_ratio
        attach("adapter", partial(adapters.write, self.net, self.lora))
        for name, layer in self.adapted.items():
            weight = self.exact_weight(name)
            weight += adapters.update(layer).to(weight.device)
            adapters.redraw(layer)
            for p in adapters.factors(layer):
                adapters.prune_moments(optimizer.state.get(p, {}), p.shape, ratio)
        self._requantise()
        attach("relora", self._write_merged)
        log.info(f"step {step}: ReLoRA merged the adapter, began a new one, and pruned {ratio:.0%}")

    def updates(self) -> dict[str, Tensor]:
        """The name of each adapted weight in the base -> its update."""
        return {f"{name}.weight": adapters.update(layer) for name, layer in self.adapted.items()}

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """What may differ from the base, under the base's names: trained tensors, and those that ReLoRA merges into."""
        tensors = {adapters.plain_name(name): p.detach() for name, p in self.net.named_parameters() if p.requires_grad}
        if self.merges:
            tensors |= {f"{name}.weight": self.exact_weight(name) for name in self.adapted}
        return tensors

    def expect(self, saved: dict[str, Any]) -> None:
        """Before loading a checkpoint: it must be of this base, and its merges stay even if ReLoRA is now off."""
        if saved.get("is_adapter"):  # which has no hash of its base
            saved["model"] = peft_folder.renamed_for(saved["model"], self.net, list(self.state_dict()))
        elif saved.get("base") != self.base_digest:
            raise Refusal(
                f"{self._options.base_model} is not the base that the checkpoint was trained on: its weights or "
                "config.json differ. Give the original as --base_model."
            )
        weights = saved["model"]
        merged_into = [name for name in self.adapted if f"{name}.weight" in weights]
        if merged_into and not self.merges:
            self.merges = True
            for name in merged_into:
                if isinstance(self.adapted[name].base_layer, FrozenLinear):
                    self.exact[name] = weights[f"{name}.weight"].clone()

    def load_state_dict(self, weights: dict[str, Tensor], strict: bool) -> None:  # type: ignore[override]
        own = self.state_dict()
        for name, weight in weights.items():
            own[name].copy_(weight)
        self._requantise()

    def export(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._write_merged(folder)
        if self.lora and not self.merges:  # after a merge, the adapter no longer fits the base
            adapters.write(self.net, self.lora, folder / "adapter")
            peft_folder.write_settings(folder / "adapter", self._options, self.tokenizer)

    def _write_merged(self, folder: Path) -> None:
        """Our changes go into a new copy of the base, since the live one may be quantised."""
        net = base.load(self.source, self._options)
        for name, tensor in self.state_dict().items():
            if ".lora_" not in name:
                net.get_parameter(name).data = tensor.cpu().contiguous()
        for name, update in self.updates().items():
            net.get_parameter(name).data = net.get_parameter(name).data + update
        merged.write(net, self.tokenizer, self.source, folder, self._options)

    @torch.no_grad()
    def logits_here_and_in(self, export: Path, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """This model's logits, and those that plain transformers computes from the export, in float32."""
        exported = base.load_as(export, self._options, torch.float32)
        ours = self.net(tokens.to(self.device), use_cache=False).logits.cpu()
        return ours, exported(tokens, use_cache=False).logits


def _unpadded(targets: Tensor, positions: Tensor | None) -> Tensor:
    """The indices of the flattened batch that are not padding."""
    indices = torch.arange(targets.numel()).view_as(targets)
    samples = [] if positions is None else samples_in(targets, positions)
    if not samples:  # plain text has no padding, and a micro-batch of nothing but padding has no weight in the step
        return indices.flatten()
    return torch.cat([indices[sample].flatten() for sample in samples])
