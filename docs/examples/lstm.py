"""An LSTM that carries its state from segment to segment: python train.py --model=docs/examples/lstm.py:LSTM"""

from typing import Any

from torch import Tensor, nn


class LSTM(nn.Module):
    def __init__(self, vocab_size: int, layers: int = 1, width: int = 256, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens: Tensor, mems: tuple[Tensor, Tensor] | None = None) -> dict[str, Any]:
        """tokens [B, T]. mems are the last segment's (h, c), each [layers, B, width], or None where the rows begin."""
        y, mems = self.lstm(self.dropout(self.embedding(tokens)), mems)
        return {"logits": self.head(self.dropout(y)), "mems": mems}
