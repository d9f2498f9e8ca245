"""A contender of benchmarks.speed: full training steps of one shape, by samebits or by the peer."""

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
    start_run(
        f"--data={folder}", f"--cache_dir={folder}/.cache", f"--device={device}", "--dropout=0.1", *options, *flags
    )
    return train.train_step


def peer(shape: dict[str, Any], device: str, flags: list[str]) -> Callable[[], Any]:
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


def main(who: str, shape: dict[str, Any], device: str, flags: list[str], threads: int) -> None:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        step = peer(shape, device, flags) if who == "peer" else ours(shape, device, flags, folder)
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
