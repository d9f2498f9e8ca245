"""The pretrained model on the disk: loading it, and knowing that it is still the same one."""

import hashlib
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import hub
from ..errors import Refusal
from ..text.cache import cache_folder
from ..text.sources import Source
from ..text.survey import survey

Tensors = dict[str, Tensor]


class Base:
    def __init__(self, o: Namespace) -> None:
        self.options = o
        self.folder, _ = hub.download(o)
        files = [
            Source(path, path.name, True) for path in (self.folder / "config.json", *hub.weight_files(self.folder))
        ]
        hashes = [facts["sha256"] for facts in survey(files, None, cache_folder(o.cache_dir))]
        self.digest = hashlib.sha256("".join(hashes).encode()).hexdigest()

    def check(self, digest: str | None) -> None:
        if digest != self.digest:
            raise Refusal(
                f"{self.options.base_model} is not the base that the checkpoint was trained on: its weights or "
                "config.json differ. Give the original as --base_model."
            )

    def load(self) -> Any:
        """On the CPU, in the type that it is stored in, with a row for each of the tokenizer's tokens."""
        o, loader = self.options, hub.import_transformers().AutoModelForCausalLM
        try:
            net, report = loader.from_pretrained(
                self.folder, dtype="auto", trust_remote_code=o.trust_remote_code, output_loading_info=True
            )
        except Exception as error:  # transformers, safetensors and the model's own code each have their own
            raise hub.unreadable(o, error) from None
        if missing := sorted(report["missing_keys"]):
            raise Refusal(f"{o.base_model} has no weights for {missing[0]}. Name a whole causal language model.")
        if getattr(net.config, "quantization_config", None):
            raise Refusal(f"{o.base_model} is stored quantised. Name the original, and add --load_in_4bit.")
        if o.vocab_size > (known := len(net.get_input_embeddings().weight)):
            net.resize_token_embeddings(o.vocab_size, mean_resizing=False)
            for table in (net.get_input_embeddings().weight.data, net.get_output_embeddings().weight.data):
                table[known:] = table[:known].mean(0)
        return net

    def write_with(self, changed: Tensors, added: Tensors, folder: Path, stops: tuple[int, ...]) -> None:
        """A model that plain transformers loads, in float32. Unchanged tensors keep the base's type in the file."""
        net = self.load()
        for name, tensor in changed.items():
            net.get_parameter(name).data = tensor.detach().cpu().contiguous()
        for name, tensor in added.items():
            net.get_parameter(name).data = net.get_parameter(name).data + tensor
        net.generation_config.eos_token_id = list(stops) or None
        net.save_pretrained(folder)
        net.config.dtype = torch.float32
        net.config.save_pretrained(folder)
