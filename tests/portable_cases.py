"""Calls that reach every rule of --portable, and runs of every model and optimizer.

As a script, it writes what they give to FOLDER/found.json, because kernels are chosen when torch is imported.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from helpers import GPT, LLAMA, LSTM, OLD_DEFAULTS, OLD_LAMB, OLD_XL, ROOT, TINY, flags, records, summary

from utils import arithmetic
from utils.run.checkpoint import digest

IDS = torch.tensor([3, 0, 3, 7, 1, 3, 0, 12, 9, 3, 2, 5])  # with repeats, one for each row
INDEX = (torch.arange(12 * 20).view(12, 20) ** 2) % 7
HIDDEN = torch.ones(12, 12, dtype=torch.bool).triu(2) | (torch.arange(12) == 4)[:, None]  # row 4 sees nothing


def heads(x):
    return x.view(12, 4, 10).transpose(0, 1)


def positive(x):
    return x.abs() + 0.25


def moderate(x):
    return x.clamp(-30, 30)


def lstm(x, y):
    state = [y[:4, :5].reshape(2, 2, 5), y[4:8, :5].reshape(2, 2, 5)]
    layer = [y[:5, :20].T * 0.3, y[5:10, :20].T * 0.3, y[10, :20], y[11, :20]]
    output, h, c = torch.lstm(x[:, :5].reshape(2, 6, 5), state, layer * 2, True, 2, 0.0, True, False, True)
    return torch.cat([output.flatten(), h.flatten(), c.flatten()])


def adam(kind):
    def steps(x, y):
        p = x.detach().clone()
        optimizer = kind([p], lr=0.1, weight_decay=0.1, fused=True)
        for step in range(3):
            p.grad = y.detach().roll(step)
            optimizer.step()
        return p

    return steps


def foreach(x, y):
    tensors, others = ([z.detach().clone(), z.detach()[0].clone(), z.detach()[1].clone()] for z in (x, y))
    torch._foreach_lerp_(tensors, others, 0.1)
    torch._foreach_addcmul_(tensors, others, others, 0.3)
    torch._foreach_addcdiv_(tensors, others, [positive(z) for z in others], [0.1, 0.2, 0.3])
    torch._foreach_addcmul_(tensors, others, others, torch.tensor([0.1, 0.2, 0.3]))
    torch._foreach_maximum_(tensors, others)
    torch._foreach_add_(tensors, torch._foreach_div(others, 3.0), alpha=0.7)
    return torch.cat([*(z.flatten() for z in tensors), torch.stack(torch._foreach_norm(tensors))])


# Functions of two matrices [12, 40].
CALLS = {
    "add": lambda x, y: torch.add(x, y, alpha=0.3).sub_(y, alpha=1.7) + torch.rsub(x, y, alpha=0.1),
    "div": lambda x, y: x / positive(y) + x / 3 + 2 / positive(y),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.3) + torch.addcdiv(y, x, positive(y), value=0.7),
    "lerp": lambda x, y: x.lerp(y, 0.1) + x.lerp(y, 0.9) + x.lerp(y, moderate(y).detach().sigmoid()),
    "out": lambda x, y: torch.tanh(x.detach(), out=x.detach().new_empty(0)),
    "foreach": foreach,
    "arange": lambda x, y: torch.arange(-1, 3, 0.1, dtype=x.dtype) + torch.linspace(0.1, 7, 40, dtype=x.dtype),
    "round": lambda x, y: x.round() + x.allclose(x + 1e-9) + 2 * x.allclose(y),
    "mm": lambda x, y: x @ y.T,
    "long mm": lambda x, y: x.repeat(1, 60) @ y.repeat(1, 60).T,
    "bmm": lambda x, y: heads(x) @ heads(y).mT,
    "addmm": lambda x, y: torch.addmm(y[0, :12], x, y.T, beta=0.5, alpha=3),
    "baddbmm": lambda x, y: torch.baddbmm(x[:, :12], heads(x), heads(y).mT, beta=-2, alpha=0.3),
    "mv": lambda x, y: x @ y[0] + x[1] @ y[1],
    "sum": lambda x, y: x.sum(0) + x.sum(1, keepdim=True) + y.sum() + heads(y).sum((0, 2)).mean(),
    "var": lambda x, y: x.var(0) + torch.var_mean(y, 1, correction=0, keepdim=True)[1] + y.std(),
    "norm": lambda x, y: torch.stack([x.norm(order, dim=1) for order in (0, 1, 2, 3, torch.inf)]),
    "cumsum": lambda x, y: x.cumsum(1) + y.cumsum(0),
    "exp": lambda x, y: torch.stack([x.clamp(max=2).exp(), x.clamp(max=2).expm1(), x.clamp(max=2).exp2()]),
    "log": lambda x, y: torch.stack([positive(x).log(), positive(x).log2(), positive(y).log10(), x.abs().log1p()]),
    "sqrt": lambda x, y: positive(x).sqrt() + positive(y).rsqrt(),
    "pow": lambda x, y: positive(x) ** y.clamp(-1, 1) + 10.0 ** y.clamp(max=1) + x.clamp(-2, 2) ** 5 + x**2,
    "sin": lambda x, y: x.sin() + y.cos(),
    "erf": lambda x, y: x.erf() + y.erfc(),
    "sigmoid": lambda x, y: x.sigmoid() + y.tanh(),
    "silu": lambda x, y: F.silu(x) + F.softplus(y, beta=2) + F.leaky_relu(x, 0.1) + F.relu6(y),
    "gelu": lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh"),
    "softmax": lambda x, y: x.softmax(1) + y.softmax(0),
    "log_softmax": lambda x, y: x.log_softmax(1) + y.logsumexp(0),
    "layer_norm": lambda x, y: F.layer_norm(x, [40], y[0], y[1]) + F.layer_norm(y, [12, 40]),
    "rms_norm": lambda x, y: F.rms_norm(x, [40], y[0], eps=1e-6),
    "cross_entropy": lambda x, y: F.cross_entropy(x, IDS, positive(y[0]).detach(), ignore_index=3),
    "cross_entropy of rows": lambda x, y: F.cross_entropy(x.T[None], IDS[None], reduction="none"),
    "mse_loss": lambda x, y: F.mse_loss(x, y) + F.mse_loss(x, y, reduction="none"),
    "embedding": lambda x, y: F.embedding(IDS, x.T, padding_idx=0) + F.embedding(IDS, y.T, scale_grad_by_freq=True),
    "scatter": lambda x, y: x.scatter_add(1, INDEX, y[:, :20]) + x.detach().scatter(1, INDEX, y.detach()),
    "index_add": lambda x, y: x.index_add(1, IDS, y[:, :12], alpha=2) + x.index_copy(1, IDS, y[:, :12]),
    "index_put": lambda x, y: x.T.index_put((IDS,), y[:, :12], accumulate=True)[IDS] + x.T[IDS],
    "assignment": lambda x, y: x.detach().T.index_put((IDS,), y.detach()[:, :12]),
    "sort": lambda x, y: x.sort(1).values[:, :3] + y.topk(3).values,
    "causal attention": lambda x, y: F.scaled_dot_product_attention(
        heads(moderate(x)), heads(moderate(y))[:2], heads(y)[2:], is_causal=True, enable_gqa=True
    ),
    "masked attention": lambda x, y: F.scaled_dot_product_attention(
        heads(moderate(x)), heads(moderate(y)), heads(x), ~HIDDEN, scale=0.2
    ),
    "lstm": lambda x, y: lstm(x, moderate(y)),
    "adam": adam(torch.optim.Adam),
    "adamw": adam(torch.optim.AdamW),
}

N = 20_000
# Each with its mean and standard deviation.
DRAWS = {
    "rand": (lambda: torch.rand(N), 0.5, 12**-0.5),
    "rand_like": (lambda: torch.rand_like(torch.empty(N)), 0.5, 12**-0.5),
    "uniform_": (lambda: torch.empty(N).uniform_(-1, 5), 2, 3**0.5),
    "randn": (lambda: torch.randn(4 * N), 0, 1),
    "randn_like": (lambda: torch.randn_like(torch.empty(N)), 0, 1),
    "normal_": (lambda: torch.empty(N).normal_(3, 0.5), 3, 0.5),
    "normal": (lambda: torch.normal(torch.ones(N), 2.0), 1, 2),
    "exponential_": (lambda: torch.empty(N).exponential_(4), 0.25, 0.25),
    "bernoulli_": (lambda: torch.zeros(N).bernoulli_(), 0.5, 0.5),
    "bernoulli": (lambda: torch.full((N,), 0.1).bernoulli(), 0.1, 0.3),
    "dropout": (lambda: F.dropout(torch.ones(N), 0.2), 1, 0.5),
    "dropout of a half": (lambda: F.dropout(torch.ones(N), 0.5), 1, 1),
    "randint": (lambda: torch.randint(3, 6, (N,)), 4, (2 / 3) ** 0.5),
    "randperm": (lambda: torch.randperm(2 * N)[:N], N, 2 * N * 12**-0.5),
    "multinomial": (lambda: torch.tensor([0.0, 3, 0, 1]).expand(N, 4).multinomial(1), 1.5, 0.75**0.5),
}


def inputs(outliers):
    """The same on every machine: from -4 to 4, and with outliers, some of ±1e4 and ±1e-4."""
    bits = np.random.SFC64(0).random_raw((2, 12, 40)) >> np.uint64(40)
    x = torch.from_numpy(bits.astype(np.float32)) * 2.0**-21 - 4
    if outliers:
        x.view(-1)[5::97] *= 1e4
        x.view(-1)[9::31] *= 1e-4
    return x.unbind()


def with_gradients(call, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    result = call(x, y)
    if result.requires_grad:
        weights = torch.arange(result.numel()).view(result.shape) % 5 - 1.5
        result.backward(weights.to(result.dtype))
    return [result.detach(), *(z.grad for z in (x, y) if z.grad is not None)]


def all_results():
    torch.manual_seed(0)
    results = [with_gradients(call, *inputs(outliers)) for call in CALLS.values() for outliers in (False, True)]
    return [results, [draw() for draw, _, _ in DRAWS.values()]]


SHORT = {"max_steps": 3, "warmup_steps": 1, "batch_size": 4, "micro_batch_size": 2, "max_eval_steps": 1, "wd": 0.01}
SHORT |= {"eval_rows": 4, "init_by_name": False}  # as when the outcomes were recorded, and so are the old defaults
XL = TINY | SHORT | OLD_XL
RUNS = {
    "xl, lamb": XL | OLD_LAMB | {"micro_batch_size": None, "ema": 0.9},
    "xl, fused_lamb": XL | OLD_LAMB | {"optim": "fused_lamb", "tgt_len": 130, "n_layer": 1, "init": "uniform"},
    "xl, adagrad": XL | {"optim": "adagrad", "tokenizer": "word", "adaptive": True, "div_val": 2},
    "sprint, muon": TINY | SHORT | {"config": "sprint", "gradient_checkpointing": True},
    "gpt, adamw": GPT | SHORT | OLD_DEFAULTS | {"optim": "adamw"},
    "lstm, sgd": LSTM | SHORT | OLD_DEFAULTS | {"optim": "sgd", "mom": 0.9},
    "llama, adam": LLAMA | SHORT | OLD_DEFAULTS | {"optim": "adam"},
    "new defaults, lamb": TINY | SHORT | {"token_shift": 2},
}
# Large enough that torch divides its work among threads.
CONTROL = {"data": ROOT / "data", "device": "cpu", "threads": 1, "max_steps": 2, "n_layer": 1, "max_new_tokens": 2}
CONTROL |= OLD_XL | OLD_LAMB | {"eval_rows": 16, "warmup_steps": 50}


def outcome(logdir):
    """The fingerprint, and a hash of every logged number and of the sample, as the first version logged them."""
    sample = (logdir / "train.log").read_text().split("a sample:")[1].partition("\n\n")[0]
    logged = [
        [{name: line[name] for name in line.keys() - {"grad_checksum", "accuracy"}} for line in records(logdir, split)]
        for split in (None, "valid", "test")
    ]
    return f"{summary(logdir)['fingerprint']} {digest([*logged, sample])[:8]}"


def main(folder):
    import train

    found = {}
    runs = {name: options | {"portable": True} for name, options in RUNS.items()}
    for name, options in (runs | {"control": CONTROL | {"portable": True}, "plain": CONTROL}).items():
        assert train.main(flags(logdir=folder / name, **options)) == 0
        found[name] = outcome(folder / name)
    arithmetic.use(portable=True)
    found["rules"] = digest(all_results())[:16]
    (folder / "found.json").write_text(json.dumps(found, indent=4))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
