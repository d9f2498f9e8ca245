"""--bigram_rows and --copy_len: what a small Transformer learns slowly, and a look-up gives it at once.

Shapes: B rows, T tokens, N = copy_len, D = d_model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blank import blank_parameter
from .config import XLConfig
from .vocabulary import Vocabulary, send

SCALE = 3.0  # these weights start at zero, and AdamW's steps do not grow with a weight
_MULTIPLIER, _PRIME = 48271, 2**31 - 1  # of a Lehmer generator, which here hashes pairs of tokens


def last_seen(keys: Tensor, n: int) -> Tensor:
    """keys [B, n + T] -> [B, T]: for each of the last T, its last place among the n before it, from 1. Else 0."""
    windows = keys.int().unfold(1, n + 1, 1)  # [B, T, n + 1]
    places = torch.arange(1, n + 1, dtype=torch.int32, device=keys.device)
    return ((windows[..., :-1] == windows[..., -1:]) * places).amax(-1).long()


class Ngrams(nn.Module):
    def __init__(self, config: XLConfig) -> None:
        super().__init__()
        c = self.config = config
        self.n_kept = c.copy_len + 1  # of the tokens before a segment
        self.bigrams = blank_parameter(c.bigram_rows, c.d_model) if c.bigram_rows else None
        self.copy_gates = blank_parameter(3, c.d_model) if c.copy_len else None  # for a match of 0, 1 and 2 tokens

    def joined(self, earlier: Tensor | None, tokens: Tensor) -> Tensor:
        """[B, n_kept + T], on the device. Before a text's start, all is token 0."""
        tokens = send(tokens, next(self.parameters()).device)
        if earlier is None:
            return F.pad(tokens, (self.n_kept, 0))
        return torch.cat([earlier[:, -self.n_kept :], tokens], dim=1)

    def forward(self, x: Tensor, text: Tensor, vocabulary: Vocabulary) -> Tensor:
        """Add to the embeddings x [B, T, D]. `text` comes from joined()."""
        N = self.config.copy_len
        tokens = text[:, 1:]
        pairs = (text[:, :-1] * _MULTIPLIER % _PRIME + tokens) * _MULTIPLIER % _PRIME  # [B, N + T]
        if self.bigrams is not None:
            x = x + SCALE * F.embedding(pairs[:, N:] % len(self.bigrams), self.bigrams)
        if self.copy_gates is not None:
            # An induction head (Olsson et al. 2022) without attention: guess that what came next then comes next now.
            of_token, of_pair = last_seen(tokens, N), last_seen(pairs, N)
            place = torch.where(of_pair > 0, of_pair, of_token)
            guess = tokens.gather(1, torch.arange(x.size(1), device=x.device) + place) * (place > 0)
            gate = F.embedding(of_token.sign() + of_pair.sign(), SCALE * self.copy_gates)
            x = x + gate * vocabulary.embed(guess, as_output=True)  # which raises the guess's logit
        return x
