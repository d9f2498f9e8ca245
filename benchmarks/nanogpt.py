"""nanoGPT's CPU recipe on transformers' GPT-2 classes: the baseline of benchmarks.speed's second table.

Prints the nats per byte of the whole validation split. The recipe's own evaluations during training are left out,
which favours it.
"""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, WARMUP, BATCH, CONTEXT = 2000, 100, 12, 64


def main(folder: Path) -> None:
    texts = [(folder / f"{split}.txt").read_text(encoding="utf-8") for split in ("train", "valid")]
    alphabet = {c: i for i, c in enumerate(sorted(set("".join(texts))))}
    train, valid = (torch.tensor([alphabet[c] for c in text]) for text in texts)
    torch.manual_seed(1337)
    shape = {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": CONTEXT, "vocab_size": len(alphabet)}
    plain = {"bos_token_id": None, "eos_token_id": None, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    # nanoGPT's GELU is the exact one, which is also the faster one here.
    model = GPT2LMHeadModel(GPT2Config(**shape, **plain, activation_function="gelu", use_cache=False))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    def loss(rows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())

    for step in range(STEPS):
        cosine = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP)))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / WARMUP if step < WARMUP else cosine
        optimizer.zero_grad()
        loss(train[torch.randint(len(train) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.eval()
    with torch.no_grad():
        windows = valid.unfold(0, CONTEXT + 1, CONTEXT)
        per_character = sum(float(loss(rows)) * len(rows) for rows in windows.split(64)) / len(windows)
    print(per_character * len(texts[1]) / len(texts[1].encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
