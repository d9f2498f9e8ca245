"""LoRA on chats beside transformers' Trainer with peft: the same model, adapter, chats, targets and precision."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

import train
from utils import g, hub
from utils.finetune.chats import Chats

from .common import Contender, peak_memory, report, start_run, table

STEPS = 3  # in a round
# Rows of 256 packed tokens hold about four of the chats in the docs, so both sides take about eight a step.
OURS = "--sample_packing", "--sequence_len=256", "--batch_size=2"
TRAINER_BATCH = 8


def flags(model: str, chats: str, device: str) -> list[str]:
    adapter = "--adapter=lora", "--lora_target_modules=q_proj,v_proj", "--lora_dropout=0.05", "--clip=1"
    data = f"--data={chats}", "--dataset=chat", "--chat_template=chatml", "--val_set_size=0"
    return [f"--base_model={model}", f"--device={device}", "--max_steps=1000", *adapter, *data, *OURS]


def ours(argv: list[str], after_step: Callable[[int], None]) -> None:
    start_run(*argv)
    while True:
        before = g.state.tokens
        after_step(train.train_step()["tokens"] - before)


def trainer(argv: list[str], after_step: Callable[[int], None]) -> None:
    """It gets our tokens and labels, and pads each batch to its longest chat."""
    import peft
    import transformers

    g.args = train.parse_args(argv)
    train.logging_setup()
    train.data_setup()
    assert isinstance(g.corpus, Chats)
    o, samples = g.options, g.corpus.splits["train"]
    assert isinstance(samples, list)
    rows = [
        {"input_ids": s.ids.tolist(), "labels": [int(i) if on else -100 for i, on in zip(*s, strict=True)]}
        for s in samples
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.download(o)[0], pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(hub.download(o)[0], dtype=torch.float32, use_cache=False)
    lora = {name: getattr(o, name) for name in ("lora_alpha", "lora_dropout")}
    model = peft.get_peft_model(model, peft.LoraConfig(r=o.lora_r, target_modules=o.lora_target_modules, **lora))
    targets = []

    class Counting(transformers.Trainer):  # type: ignore[name-defined, unused-ignore]
        def training_step(self, model: Any, inputs: dict[str, Any], *more: Any) -> Any:
            targets.append(int((inputs["labels"][:, 1:] != -100).sum()))
            return super().training_step(model, inputs, *more)

    clock = transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: after_step(targets[-1])
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
        settings = {"per_device_train_batch_size": TRAINER_BATCH, "learning_rate": o.lr, "max_steps": o.max_steps}
        args = transformers.TrainingArguments(folder, use_cpu=o.device == "cpu", **settings, **quiet)
        Counting(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), rows, callbacks=[clock]).train()


def contend(who: str, argv: list[str]) -> None:
    """Each side keeps its own loop, which waits after every round until it is asked for another."""
    counts: list[int] = []
    sys.stdin.readline()
    began = time.perf_counter()

    def after_step(targets: int) -> None:
        nonlocal began
        counts.append(targets)
        if len(counts) == STEPS:
            memory = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else peak_memory()
            report(speed=sum(counts) / (time.perf_counter() - began), targets=sum(counts) / STEPS, memory=memory)
            counts.clear()
            if not sys.stdin.readline():
                sys.exit()
            began = time.perf_counter()

    (ours if who == "samebits" else trainer)(argv, after_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help="a file of conversations")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    argv = flags(args.model, args.chats, args.device)
    sides = {who: Contender(sys.executable, "benchmarks.finetune", who, argv) for who in ("samebits", "Trainer")}
    rounds = [{who: side.round() for who, side in sides.items()} for _ in range(args.rounds)]
    rows = []
    for who, side in sides.items():
        side.close()
        speed, targets = (median(results[who][key] for results in rounds) for key in ("speed", "targets"))
        lead = median(results["samebits"]["speed"] for results in rounds) / speed
        rows.append([who, f"{targets:.0f}", f"{speed:.0f}", f"{rounds[-1][who]['memory'] / 1e9:.2f}", f"{lead:.2f}"])
    table(f"LoRA on {args.model}, float32.", ["", "targets a step", "targets/s", "peak GB", "samebits' lead"], rows)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):  # as Contender starts it
        contend(*json.loads(sys.argv[1]))
    else:
        main()
