"""What --help opens with: examples, and the flags that most users need."""

EXAMPLES = """\
python train.py --config=laptop  # a small model, in a minute on a CPU
python train.py --data=my_text.txt --tokenizer=bpe --logdir=out/mine
python train.py --logdir=out/mine --resume  # after any interruption
python train.py --init_from=out/mine --generate "Once upon a time"
python train.py --init_from=out/mine --eval --data=other_text.txt
python train.py --model=llama --n_layer=4 --d_model=256 --optim=muon
python train.py --base_model=HuggingFaceTB/SmolLM2-135M --adapter=lora
"""

MOST_USED = (
    "config",
    "data",
    "tokenizer",
    "logdir",
    "resume",
    "model",
    "n_layer",
    "d_model",
    "tgt_len",
    "batch_size",
    "optim",
    "lr",
    "max_steps",
    "bf16",
    "init_from",
    "generate",
    "eval",
    "export",
    "base_model",
    "adapter",
)
