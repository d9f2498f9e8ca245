"""--legacy_layers: a pretrained model that also trains its vision tower, and the fused experts that peft picks."""

from argparse import Namespace
from typing import Any

from torch import Tensor, nn

from ..config.kinds import is_regex
from ..errors import log
from ..finetune import adapters
from ..finetune.pretrained import Pretrained


class WithLegacyLayers(Pretrained):
    def choose_what_to_train(self, o: Namespace) -> Any:
        """peft gets the short names, and adapts whatever they match."""
        if not o.adapter:
            return None
        head = self.net.get_output_embeddings()
        others = {name: m for name, m in self.net.named_modules() if m is not head}
        linear = {name: m for name, m in others.items() if isinstance(m, nn.Linear) or adapters.is_transposed(m)}
        targets = o.lora_target_modules or sorted(adapters.short_names(linear))
        adapted = adapters.matching(linear, targets, "lora_target_modules")
        if any(map(is_regex, targets)):
            targets = sorted(adapted)
        return adapters.inject(self.net, o, adapted, targets, has_new_tokens=bool(self.tokenizer.about["added"]))

    def updates(self) -> dict[str, Tensor]:
        found = {}
        for name, layer in self.adapted.items():
            if hasattr(layer, "parameter_name"):  # fused experts
                weight_name = adapters.plain_name(f"{name}.{layer.parameter_name}")
                found[weight_name] = layer.get_delta_weight("default").detach().cpu()
            else:
                found[f"{name}.weight"] = adapters.update(layer)
        return found

    def expect(self, saved: dict[str, Any]) -> None:
        """The oldest checkpoints have both adapters of fused experts under one name, and so lack the inner one."""
        super().expect(saved)
        weights = saved["model"]
        lost = {name: x for name, x in self.state_dict().items() if ".base_layer.lora_" in name and name not in weights}
        if lost and not saved.get("is_adapter"):
            log.warning("the checkpoint lacks one of the two adapters of each layer's experts, so those start anew")
            weights |= lost
