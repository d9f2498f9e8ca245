"""A contender of benchmarks.speed: full training steps of one shape, by samebits or by a peer."""

import itertools
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .common import peak_memory, report, start_run

STEPS = 3  # in a round, at least
SECONDS = {"cpu": 0.0, "cuda": 1.0}  # and so long: three steps on a GPU are too short to time


def tokens(vocab_size: int, n: int) -> np.ndarray:
    """Zipf's law, roughly, so that an adaptive softmax sees its tail clusters as seldom as in text."""
    return (vocab_size ** np.random.default_rng(0).random(n)).astype(np.int64) - 1


def precision_of(flags: list[str]) -> torch.dtype:
    if "--fp16" in flags:
        return torch.float16
    return torch.bfloat16 if "--bf16" in flags else torch.float32


def ours(shape: dict[str, Any], device: str, flags: list[str], folder: str) -> Callable[[], Any]:
    import train

    np.save(f"{folder}/train.npy", tokens(shape["vocab_size"], 2_000_000))
    options = [f"--{name}={value}" for name, value in shape.items()] + ["--max_steps=1e6"]
    start_run(f"--data={folder}", f"--cache_dir={folder}/.cache", f"--device={device}", *options, *flags)
    return train.train_step


def transfo_xl(shape: dict[str, Any], device: str, flags: list[str]) -> Callable[[], Any]:
    """transformers 4.35.2's model, with the same clipping and the same LAMB."""
    warnings.simplefilter("ignore", FutureWarning)  # an old transformers on a new torch
    from transformers import TransfoXLConfig, TransfoXLLMHeadModel

    from utils.optim.lamb import Lamb

    B, T = shape["batch_size"], shape["tgt_len"]
    same = {name: shape[name] for name in ("vocab_size", "n_layer", "d_model", "n_head", "d_head", "d_inner")}
    settings = {"div_val": 1, "same_length": False, "trainer_compatible": True, "dropout": 0.1, "dropatt": 0.0}
    config = TransfoXLConfig(**same, **settings, d_embed=shape["d_model"], mem_len=T, cutoffs=shape.get("cutoffs", []))
    model = TransfoXLLMHeadModel(config).to(device).train()
    optimizer, mems = Lamb(model.parameters(), 0.001), None
    batches = itertools.cycle(torch.from_numpy(tokens(shape["vocab_size"], 300 * B * T)).view(-1, B, T))
    torch.backends.cuda.matmul.allow_tf32 = "--tf32" in flags
    dtype = precision_of(flags)
    scale = 1024.0 if dtype == torch.float16 else 1.0

    def step() -> float:
        nonlocal mems
        model.zero_grad()
        ids = next(batches).to(device)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            output = model(ids, mems=mems, labels=ids)
        mems = output.mems
        (scale * output.loss).backward()  # LAMB's update does not depend on the gradient's scale
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25 * scale)
        optimizer.step()
        return output.loss.item()

    return step


def llama(s: dict[str, Any]) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=s["vocab_size"],
        num_hidden_layers=s["n_layer"],
        num_attention_heads=s["n_head"],
        num_key_value_heads=s["n_head"] // 2,
        hidden_size=s["d_model"],
        intermediate_size=s["d_inner"],
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def litgpt(s: dict[str, Any]) -> torch.nn.Module:
    from litgpt import GPT, Config

    config = Config(
        block_size=s["tgt_len"],
        padded_vocab_size=s["vocab_size"],
        n_layer=s["n_layer"],
        n_head=s["n_head"],
        n_query_groups=s["n_head"] // 2,
        n_embd=s["d_model"],
        intermediate_size=s["d_inner"],
        rotary_percentage=1.0,  # these make it a Llama
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    return GPT(config)


def bare_loop(model: torch.nn.Module, shape: dict[str, Any], device: str, flags: list[str]) -> Callable[[], Any]:
    """With the clipping and the AdamW of samebits, and torch's own settings."""
    B, T = shape["batch_size"], shape["tgt_len"]
    batches = itertools.cycle(torch.from_numpy(tokens(shape["vocab_size"], 300 * B * (T + 1))).view(-1, B, T + 1))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 0.002, weight_decay=0.0, fused=True)
    forward: Callable[..., Any] = torch.compile(model) if "--compile" in flags else model
    dtype = precision_of(flags)

    def step() -> float:
        rows = next(batches).to(device)
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            output = forward(rows[:, :-1])
            loss = F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def main(who: str, shape: dict[str, Any], device: str, flags: list[str], threads: int) -> None:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        if who == "ours":
            step = ours(shape, device, flags, folder)
        elif who == "transfo_xl":
            step = transfo_xl(shape, device, flags)
        else:
            step = bare_loop({"llama": llama, "litgpt": litgpt}[who](shape), shape, device, flags)
        for _ in sys.stdin:
            began, steps = time.perf_counter(), 0
            while steps < STEPS or time.perf_counter() - began < SECONDS[device]:
                step()
                steps += 1
            torch.get_device_module(device).synchronize()
            memory = torch.cuda.max_memory_allocated() if device == "cuda" else peak_memory()
            report(seconds=(time.perf_counter() - began) / steps, memory=memory)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
