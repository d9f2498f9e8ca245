"""Tokens in and out: the embedding and the softmax, tied or not, plain or adaptive.

Adaptive (Grave et al. 2017; Baevski and Auli 2019) means that the cutoffs divide the vocabulary into a
head of frequent tokens and tail clusters of rare ones. Token ids stay on the CPU until they are
sorted into clusters, so that a GPU is never waited for.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..text.batches import IGNORE
from . import loss as losses
from .blank import blank_parameter
from .config import XLConfig

LAYER_TABLE_SCALE = 4.0  # a row learns only from its own token, so each update must count for more


def send(ids: Tensor, device: torch.device) -> Tensor:
    """Copy to the device, on CUDA without waiting."""
    if device.type == "cuda" and ids.is_cpu:
        return ids.contiguous().pin_memory().to(device, non_blocking=True)
    return ids.to(device)


def matrices(shapes: Sequence[tuple[int, ...]]) -> nn.ParameterList:
    return nn.ParameterList(blank_parameter(*shape) for shape in shapes)


class Logits:
    """Vocabulary's ways to score, for a model whose states [N, V] are logits already."""

    def loss(self, h: Tensor, targets: Tensor) -> Tensor:
        return losses.logits_loss(h, send(targets, h.device))

    def log_probs(self, h: Tensor) -> Tensor:
        return h.float().log_softmax(-1)

    def scores(self, h: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, targets = self.log_probs(h), send(targets, h.device)
        return F.nll_loss(log_probs, targets, reduction="none"), log_probs.argmax(-1) == targets


class Vocabulary(nn.Module):
    def __init__(self, config: XLConfig) -> None:
        super().__init__()
        c = self.config = config
        self.clusters = list(pairwise([0, *c.cutoffs, c.vocab_size]))
        # With div_val 1, the clusters are slices of one table. Otherwise each has its own, narrower one.
        spans = self.clusters if c.div_val > 1 else [(0, c.vocab_size)]
        tables = [(stop - start, c.d_embed // c.div_val**i) for i, (start, stop) in enumerate(spans)]
        projected = c.div_val > 1 or c.d_embed != c.d_model
        self.tables = matrices(tables)
        self.projections = matrices([(c.d_model, width) for _, width in tables if projected])
        self.out_tables = matrices(tables if c.not_tied else [])
        self.out_biases = matrices([(rows,) for rows, _ in tables])
        self.layer_tables = matrices([(c.vocab_size, c.d_inner)] * c.n_layer if c.layer_embeddings else [])
        self.head_projection = blank_parameter(c.d_model, c.d_embed) if projected else None
        if c.cutoffs:  # one more head logit per tail cluster, last cluster first
            self.cluster_weight = blank_parameter(len(c.cutoffs), c.d_embed)
            self.cluster_bias = blank_parameter(len(c.cutoffs))

    def members(self, ids: Tensor, cluster: int) -> tuple[Tensor, Tensor]:
        """Where ids [N] holds this cluster's tokens, and their ids within it; both on the device."""
        start, stop = self.clusters[cluster]
        where = ((ids >= start) & (ids < stop)).nonzero()[:, 0]
        return send(where, self.tables[0].device), send(ids[where] - start, self.tables[0].device)

    def embed(self, tokens: Tensor, as_output: bool = False) -> Tensor:
        """[B, T] -> [B, T, d_model], in float32. `as_output` takes the rows of the softmax's weights."""
        tables = self.out_tables if as_output and self.out_tables else self.tables
        if len(tables) == 1:
            x = F.embedding(send(tokens, tables[0].device), tables[0])
            x = F.linear(x, self.projections[0]).float() if self.projections else x
        else:
            x = tables[0].new_zeros(tokens.numel(), self.config.d_model)
            for i, (table, projection) in enumerate(zip(tables, self.projections, strict=True)):
                where, ids = self.members(tokens.flatten(), i)
                x = x.index_copy(0, where, F.linear(F.embedding(ids, table), projection).float())
        return x.view(*tokens.shape, -1) * self.config.d_model**0.5

    def embed_for_layer(self, tokens: Tensor, layer: int) -> Tensor:
        """[B, T] -> [B * T, d_inner], for --layer_embeddings: weights that cost a look-up, and no matmul."""
        table = self.layer_tables[layer]
        return F.embedding(send(tokens, table.device).flatten(), table).mul_(LAYER_TABLE_SCALE)

    def output_layers(self) -> Iterator[tuple[Tensor | None, Tensor, Tensor]]:
        """Projection, weight and bias of the head's softmax, then of each tail cluster's."""
        weights, biases = list(self.out_tables or self.tables), list(self.out_biases)
        if len(weights) < len(self.clusters):
            sizes = [stop - start for start, stop in self.clusters]
            weights, biases = list(weights[0].split(sizes)), list(biases[0].split(sizes))
        if self.config.cutoffs:
            weights[0] = torch.cat([weights[0], self.cluster_weight])
            biases[0] = torch.cat([biases[0], self.cluster_bias])
        yield self.head_projection, weights[0], biases[0]
        for i in range(1, len(self.clusters)):
            projection = self.projections[min(i, len(self.projections) - 1)] if self.projections else None
            yield projection, weights[i], biases[i]

    def softmaxes(self, h: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        """For the head and each tail cluster: the rows of h it scores, its input, weight, bias and targets."""
        for i, (projection, weight, bias) in enumerate(self.output_layers()):
            if i == 0:
                cluster = torch.bucketize(targets, targets.new_tensor(self.config.cutoffs), right=True)
                ids = send(torch.where(cluster == 0, targets, len(weight) - cluster), h.device)
                where, x = torch.arange(len(h), device=h.device), h
            else:
                where, ids = self.members(targets, i)
                x = h.index_select(0, where)
            if projection is not None:
                x = x @ projection
            yield where, x, weight, bias, ids

    def loss(self, h: Tensor, targets: Tensor) -> Tensor:
        """h [N, d_model], targets [N] -> the summed loss in nats. A target of IGNORE adds nothing."""
        is_target = targets != IGNORE  # on the CPU, so that a GPU is not waited for
        if not (self.config.autograd or is_target.all()):  # cross_entropy skips the others by itself
            where = is_target.nonzero()[:, 0]
            h, targets = h.index_select(0, send(where, h.device)), targets[where]
        sums = [losses.chosen_loss(x, w, bias, ids, self.config) for _, x, w, bias, ids in self.softmaxes(h, targets)]
        return torch.stack(sums).sum()

    def _all_logits(self, h: Tensor) -> Iterator[Tensor]:
        for projection, weight, bias in self.output_layers():
            yield F.linear(h if projection is None else h @ projection, weight, bias).float()

    def logits(self, h: Tensor) -> Tensor:
        """h [..., d_model] -> [..., vocab_size]. With cutoffs, those of the head's softmax only."""
        return next(self._all_logits(h))

    def log_probs(self, h: Tensor) -> Tensor:
        """h [N, d_model] -> [N, vocab_size]."""
        head, *tails = (logits.log_softmax(-1) for logits in self._all_logits(h))
        if not tails:
            return head
        rare = [tail + head[:, -i, None] for i, tail in enumerate(tails, 1)]  # log p(token | cluster) + log p(cluster)
        return torch.cat([head[:, : -len(tails)], *rare], dim=1)

    def scores(self, h: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """h [N, d_model], targets [N] -> each target's loss [N], and whether it is the likeliest token [N].

        It is cheaper than log_probs where there are clusters.
        """
        each, best = h.new_zeros(len(h), dtype=torch.float32), None
        for where, x, weight, bias, ids in self.softmaxes(h, targets):
            logits = F.linear(x, weight, bias).float()
            each[where] += F.cross_entropy(logits, ids, reduction="none")
            best = logits.argmax(-1) if best is None else best  # in the head
        assert best is not None
        if self.config.cutoffs:  # a rare token can be the likeliest only where a cluster leads the head
            is_open = best >= self.config.cutoffs[0]
            best[is_open] = self.log_probs(h[is_open]).argmax(-1)
        return each, best == send(targets, h.device)
