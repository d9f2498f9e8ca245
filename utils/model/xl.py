"""Transformer-XL (Dai et al. 2019). Shapes: L layers, B rows, T tokens, M remembered positions, D = d_model."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import gpu
from ..errors import Refusal
from ..randomness import keyed
from .attention import Attention, Cache
from .blank import blank, blank_parameter, is_blank
from .config import ABSOLUTE, RELATIVE, XLConfig
from .dropout import add_dropout, dropout, relu_dropout
from .edits import is_edited
from .interface import LanguageModel, Mems
from .linear import ScaledLinear, is_hooked
from .positions import Positions, attention_mask, countdown, sinusoids
from .vocabulary import Vocabulary

_READ_AT_ONCE = 4096  # in generation, the most positions that are prepared or read in one go


class FeedForward(nn.Module):
    """Plain autograd, as attention is: hand-written backward passes gain less than 10% on a CPU."""

    def __init__(self, config: XLConfig) -> None:
        super().__init__()
        self.config = config
        self.up = blank(nn.Linear(config.d_model, config.d_inner))
        self.down = blank(ScaledLinear(config.d_inner, config.d_model))

    def forward(self, x: Tensor, token_bias: Tensor | None = None) -> Tensor:
        c = self.config
        h = self.up(x.flatten(0, 1))
        if is_hooked(self.up):  # the activation works in place, and a hook may have kept h
            h = h.clone()
        if token_bias is not None:
            h += token_bias
        if c.activation == "relu2":
            h, scale = dropout(h.relu_() * h, c.dropout, self.training), 1.0
        else:
            h, scale = relu_dropout(h, c.dropout, self.training)
        y = self.down(h, scale=scale) if type(self.down) is ScaledLinear else self.down(h * scale)
        return y.view(x.shape)


class TokenShift(nn.Module):
    """Add a learnt multiple of each previous position, by channel: the short causal convolution of Primer and RWKV."""

    def __init__(self, config: XLConfig) -> None:
        super().__init__()
        self.shares = nn.ParameterList(torch.zeros(config.d_model) for _ in range(config.token_shift))

    def forward(self, x: Tensor, mem: Tensor | None, cache: Cache | None) -> Tensor:
        n, T = len(self.shares), x.size(1)
        past = cache.inputs if cache else mem
        text = x if past is None else torch.cat([past[:, -n:], x], dim=1)
        if text.size(1) < n + T:
            text = F.pad(text, (0, 0, n + T - text.size(1), 0))
        if cache:
            cache.inputs = text[:, -n:]
        for back, share in enumerate(self.shares, 1):
            x = torch.addcmul(x, text[:, n - back : n - back + T], share)
        return x


class Block(nn.Module):
    def __init__(self, config: XLConfig) -> None:
        super().__init__()
        self.config = config
        self.shift = TokenShift(config) if config.token_shift else None
        self.attention = Attention(config)
        self.attention_norm = blank(nn.LayerNorm(config.d_model))
        self.ff = FeedForward(config)
        self.ff_norm = blank(nn.LayerNorm(config.d_model))

    def forward(
        self,
        x: Tensor,
        mem: Tensor | None,
        at: Positions,
        biases: Tensor,
        cache: Cache | None,
        token_bias: Tensor | None = None,
    ) -> Tensor:
        def add(x: Tensor, branch: Tensor) -> Tensor:
            return add_dropout(x, branch, self.config.dropout, self.training)

        ff = self.ff if token_bias is None else partial(self.ff, token_bias=token_bias)
        residual = self.shift(x, mem, cache) if self.shift else x
        if self.config.pre_lnorm:
            mem = None if mem is None else self.attention_norm(mem)
            x = add(residual, self.attention(self.attention_norm(x), mem, at, biases, cache))
            return add(x, ff(self.ff_norm(x)))
        x = self.attention_norm(add(residual, self.attention(x, mem, at, biases, cache)))
        return self.ff_norm(add(x, ff(x)))


class TransformerXL(LanguageModel):
    vocabulary: Vocabulary
    takes_any_length = True

    def __init__(self, config: XLConfig) -> None:
        super().__init__()
        if is_edited("relative_attention"):
            config = replace(config, fused_attention=False)
        self.config = config
        self.vocabulary = Vocabulary(config)
        self.ngrams = None
        if config.bigram_rows or config.copy_len:
            from .ngrams import Ngrams

            self.ngrams = Ngrams(config)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        relative = config.attn_type == RELATIVE
        # The paper's u and v, shared by all layers: added to the queries for content and for position.
        self.r_w_bias = blank_parameter(config.n_head, config.d_head) if relative else None
        self.r_r_bias = blank_parameter(config.n_head, config.d_head) if relative else None
        self.initialise()

    @torch.no_grad()
    def initialise(self) -> None:
        """Draw what is still blank. A draw depends on its tensor's name, so ablations at one seed share the rest."""
        seed = torch.initial_seed()
        for name, p in self.named_parameters():
            if p.is_meta:  # the model is only being counted
                continue
            if (where := is_blank(p)).any():
                with keyed(p.device, seed, name) if self.config.init_by_name else nullcontext():
                    p.copy_(torch.where(where, self.drawn(name, torch.empty_like(p)), p))
            if p.isnan().any():
                raise Refusal(
                    f"an edit leaves {name} empty, or computes with it while it is blank. Give it values, make it "
                    "with blank_parameter(), or change it after initialise()."
                )

    def drawn(self, name: str, x: Tensor) -> Tensor:
        c = self.config
        is_look_up = "layer_tables" in name or name.startswith("ngrams.")
        is_bias = x.dim() == 1 and "bias" in name
        ends_branch = name.endswith(("out.weight", "down.weight"))
        if name.endswith("norm.weight"):
            return x.normal_(1.0, c.init_std)
        if "projection" in name:
            return x.normal_(0.0, c.proj_init_std)
        if is_bias or is_look_up or (c.zero_init and ends_branch):
            return x.zero_()
        return x.uniform_(-c.init_range, c.init_range) if c.init == "uniform" else x.normal_(0.0, c.init_std)

    def positions(self, x: Tensor, K: int, window: int | None, span: int) -> Positions:
        """For the T tokens of x as the last of K keys. A relative table covers at least `span` distances."""
        c = self.config
        if c.attn_type == RELATIVE:
            distances = gpu.aligned(K + 1) if gpu.is_used(x) else K + 1
            table = sinusoids(countdown(max(distances, span), c.clamp_len, x.device), c.d_model)
            table = gpu.autocast_copy(dropout(table, c.dropout, self.training))
        elif c.attn_type == ABSOLUTE:
            table = sinusoids(countdown(K, c.clamp_len, x.device), c.d_model)
        else:
            table = sinusoids(torch.arange(K, device=x.device), c.d_head)
        mask = gpu.autocast_copy(attention_mask(x.size(1), K, window, x.device))
        return Positions(mask, table, causal=window is None)

    def padded(self, x: Tensor, mems: Tensor | None, mem_len: int, window: int | None) -> tuple[Tensor, Positions]:
        """Memory at its full length, the empty part masked: compiled layers see one shape while it fills."""
        if mems is None:
            mems = x.new_zeros(len(self.layers), len(x), 0, x.size(2))
        empty = mem_len - mems.size(2)
        at = self.positions(x, mem_len + x.size(1), window, span=0)
        at.mask[:, :empty] = -torch.inf
        return F.pad(mems, (0, 0, empty, 0)), at._replace(causal=False)

    def encode(
        self,
        tokens: Tensor,
        mems: Tensor | None,
        mem_len: int,
        window: int | None,
        caches: list[Cache] | None = None,
        text: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """tokens [B, T], mems [L, B, M, D] -> hidden states [B, T, D] and the next mems.

        A query sees at most `window` positions. Generation passes caches in the place of mems.
        `text` is for self.ngrams: the tokens, joined to those before them.
        """
        c = self.config
        x = self.vocabulary.embed(tokens)
        if self.ngrams:
            x = self.ngrams(x, self.ngrams.joined(None, tokens) if text is None else text, self.vocabulary)
        past = caches[0].kv if caches else mems
        K = x.size(1) + (0 if past is None else past.size(-2))
        if c.compile and self.training and mem_len:
            past, at = self.padded(x, mems, mem_len, window)
        else:
            span = 2 * min(window, _READ_AT_ONCE) if caches and window else 0  # a cached table serves later inputs too
            past, at = mems, self.positions(x, K, window, span)
        if c.attn_type == ABSOLUTE:
            x = x + at.table
        x = dropout(x, c.dropout, self.training)
        u, v = self.r_w_bias, self.r_r_bias
        biases = None if u is None or v is None else gpu.autocast_copy(torch.stack([u, v]))
        inputs = []
        layers: list[Callable[..., Tensor]] = list(self.layers)
        if gpu.is_autocast(x) and self.training and not c.compile:  # the compiler fuses casts itself
            from .. import gpu_forms

            layers = [partial(gpu_forms.call_with_cast_weights, layer) for layer in self.layers]
        for i, layer in enumerate(layers):
            inputs.append(x.detach())
            mem = None if past is None else past[i]
            cache = caches[i] if caches else None
            arguments = [x, mem, at, biases, cache]
            if c.layer_embeddings:
                arguments.append(self.vocabulary.embed_for_layer(tokens, i))
            if c.gradient_checkpointing and self.training:
                from .recompute import recomputed

                x = recomputed(self.layers[i], layer, *arguments)
            else:
                x = layer(*arguments)
        return dropout(x, c.dropout, self.training), remember(mems, inputs, mem_len)

    def forward(self, tokens: Tensor, targets: Tensor, mems: Mems = None) -> tuple[Tensor, Mems]:
        """tokens and targets [B, T], on the CPU or the device -> the summed loss, and the next mems."""
        h, mems = self.states(tokens, mems, self.config.mem_len)
        return self.vocabulary.loss(h.flatten(0, 1), targets.flatten()), mems

    def states(self, tokens: Tensor, mems: Mems, mem_len: int | None) -> tuple[Tensor, Mems]:
        """The hidden states [B, T, D], which self.vocabulary scores, and the next mems."""
        mem_len = self.config.mem_len if mem_len is None else mem_len
        window = mem_len if self.config.same_length else None
        if not self.ngrams:
            return self.encode(tokens, mems, mem_len, window)
        inputs, earlier = (mems["inputs"], mems["tokens"][0]) if mems else (None, None)
        text = self.ngrams.joined(earlier, tokens)
        h, inputs = self.encode(tokens, inputs, mem_len, window, text=text)
        kept = text[None, :, -self.ngrams.n_kept :]  # all mems have their rows on dimension 1
        return h, ({"inputs": inputs, "tokens": kept} if mem_len else None)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def embeddings(self) -> set[nn.Parameter]:
        return super().embeddings().union(self.ngrams.parameters() if self.ngrams else ())

    def fit_memory(self, mems: Mems) -> Mems:
        mem_len = self.config.mem_len
        if not mem_len:
            return None
        return mems | {"inputs": mems["inputs"][:, :, -mem_len:]} if self.ngrams else mems[:, :, -mem_len:]

    def reader(self, window: int) -> Callable[[list[int]], Tensor]:
        """Each position sees the last `window` ones, through the keys and values that each layer keeps."""
        if self.config.attn_type == ABSOLUTE:  # every new token moves all positions, so nothing can be kept
            return super().reader(window)
        caches = [Cache() for _ in self.layers]
        text = None

        def read(ids: list[int]) -> Tensor:
            nonlocal text
            for part in torch.tensor([ids]).split(min(window, _READ_AT_ONCE), dim=1):
                text = self.ngrams.joined(text, part) if self.ngrams else None
                h, _ = self.encode(part, None, 0, window, caches, text)
                for cache in caches:
                    cache.forget(keep=window - 1)
            return self.vocabulary.log_probs(h[:, -1])[0]

        return read


def remember(mems: Tensor | None, inputs: list[Tensor], mem_len: int) -> Tensor | None:
    """Each layer's last mem_len inputs: [L, B, ≤ mem_len, D]."""
    if mem_len == 0:
        return None
    new = torch.stack([x[:, -mem_len:] for x in inputs])
    room = mem_len - new.size(2)
    if mems is None or room == 0:
        return new
    return torch.cat([mems[:, :, -room:], new], dim=2)
