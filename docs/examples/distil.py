"""A small GPT learns from an exported one (Hinton et al. 2015). Name that in --model_args."""

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from .gpt import GPT


class Distil(nn.Module):
    def __init__(self, vocab_size, teacher, temperature=2.0, layers=1, width=64):
        super().__init__()
        self.temperature = temperature
        self.student = GPT(vocab_size, layers, width)
        self.teacher = GPT(vocab_size).requires_grad_(False).eval()
        self.teacher.load_state_dict(load_file(f"{teacher}/model.safetensors"))

    def forward(self, tokens, targets=None):
        logits = self.student(tokens)
        if targets is None:  # as in sampling
            return logits
        real = targets != -100
        ours, theirs = logits[real].float() / self.temperature, self.teacher(tokens)[real].float() / self.temperature
        kl = F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
        agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
        return {"logits": logits, "loss": self.temperature**2 * kl, "metrics": {"agreement": agreement}}
