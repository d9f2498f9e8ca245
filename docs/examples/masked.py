"""BERT's objective, which sees both sides: python train.py --model=docs/examples/masked.py:Masked --optim=muon"""

import torch
import torch.nn.functional as F
from torch import nn


class Masked(nn.Module):
    def __init__(self, vocab_size, width=128, layers=2, context=256, rate=0.15):
        super().__init__()
        self.rate, self.mask_id = rate, vocab_size
        self.embedding, self.positions = nn.Embedding(vocab_size + 1, width), nn.Embedding(context, width)
        settings = {"nhead": 4, "dim_feedforward": 4 * width, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, **settings) for _ in range(layers)))
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens, targets=None):
        hidden = torch.zeros_like(tokens, dtype=torch.bool)
        if targets is not None:  # they only tell the padding, which is -100
            hidden = (torch.rand(tokens.shape, device=tokens.device) < self.rate) & (targets != -100)
        x = self.embedding(tokens.masked_fill(hidden, self.mask_id)) + self.positions.weight[: tokens.size(1)]
        logits = self.head(self.layers(x))
        n = hidden.sum().clamp(min=1)
        loss = F.cross_entropy(logits[hidden], tokens[hidden], reduction="sum") / n
        accuracy = (logits.argmax(-1) == tokens)[hidden].sum() / n
        return {"logits": logits, "loss": loss, "metrics": {"accuracy": accuracy}}
