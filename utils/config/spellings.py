"""Other trainers' spellings of our options, and what they offer that we do not. None of it shows in --help."""

from typing import Any

from .kinds import switch

RENAMED = {
    # the original Transformer-XL
    "work_dir": "logdir",
    "max_step": "max_steps",
    "warmup_step": "warmup_steps",
    "batch_chunk": "gradient_accumulation_steps",
    "restart": "resume",
    "restart_dir": "logdir",
    "decay_rate": "lr_factor",
    "lr_min": "eta_min",
    # axolotl
    "sequence_len": "tgt_len",
    "num_epochs": "epochs",
    "output_dir": "logdir",
    "learning_rate": "lr",
    "optimizer": "optim",
    "lr_scheduler": "scheduler",
    "weight_decay": "wd",
    "max_grad_norm": "clip",
    "save_steps": "save_interval",
    "eval_steps": "eval_interval",
    "logging_steps": "log_interval",
    "save_total_limit": "keep",
    "revision_of_model": "model_revision",
    "auto_resume_from_checkpoints": "resume",
}

# (option, value) -> the options that it stands for
MEANS: dict[tuple[str, str], dict[str, Any]] = {
    ("scheduler", "dev_perf"): {"scheduler": "constant", "reduce_lr_on_plateau": 1000},
    ("scheduler", "warmup_stable_decay"): {"scheduler": "wsd"},
    ("optim", "adamw_torch"): {"optim": "adamw"},
    ("optim", "adamw_torch_fused"): {"optim": "adamw"},
    ("optim", "adamw_bnb_8bit"): {"optim": "adamw_8bit"},
    ("attn_type", "rotary"): {"attn_type": 4},
    ("max_eval_steps", "_1"): {"max_eval_steps": 0},
    ("d_embed", "_1"): {"d_embed": None},
    ("relora_steps", "0"): {"relora_steps": None},
    ("spike_threshold", "off"): {"spike_threshold": None},
}

TORCHRUN = "for several GPUs, launch with: torchrun --nproc_per_node=N train.py ..."
NOTICES = {
    "cuda": "a GPU is used whenever there is one; --device chooses",
    "multi_gpu": TORCHRUN,
    "gpu0_bsz": TORCHRUN,
    "flash_attention": "it falls back to torch's fused attention, which has flash kernels where the GPU allows",
}
# What is always so. Each is accepted at the value that turns it on.
ALWAYS = {
    "save_safetensors": "models are always written as safetensors",
    "use_tensorboard": "TensorBoard's files are always written",
}

# option -> what to do instead. Each is accepted at the value that turns it off.
NOT_OFFERED = {
    "ext_len": "extended context is not offered; use --mem_len",
    "sample_softmax": "sampled softmax is not offered; use --adaptive",
    "varlen": "segments of varying length are not offered; leave it out",
    **dict.fromkeys(("fsdp", "fsdp_config", "deepspeed"), f"sharding is not offered; {TORCHRUN}"),
    "gptq": "GPTQ is not offered; use --load_in_4bit",
    **dict.fromkeys(("xformers_attention", "flash_optimum"), "it is not offered; torch's fused attention is used"),
    **dict.fromkeys(
        ("hub_model_id", "hub_strategy", "push_to_hub", "push_to_hub_model_id", "push_dataset_to_hub"),
        "hub uploads are not offered; --export writes a folder that you can upload",
    ),
    "train_on_inputs": "training on the user's turns is not offered; leave it out",
    "load_4bit": "its successor is --load_in_4bit",
    "max_packed_sequence_len": "its successor is --sample_packing, with --sequence_len",
}
REFUSED_VALUES = {
    ("attn_type", "1"): "learnt relative positions are not offered; use 0, 2 or 4",
    ("attn_type", "3"): "learnt absolute positions are not offered; use 0, 2 or 4",
}

KNOWN = (*RENAMED, *NOTICES, *ALWAYS, *NOT_OFFERED)


def is_off(value: Any) -> bool:
    try:
        return value in (None, "-1", [], {}) or not switch(value)
    except ValueError:
        return False


def translate(given: dict[str, Any], problems: list[str], notices: list[str]) -> dict[str, Any]:
    """The same options under our names. A given option wins over one that a value only implies."""
    ours: dict[str, Any] = {}
    implied: dict[str, Any] = {}
    for typed, value in given.items():
        name = RENAMED.get(typed, typed)
        pair = name, str(value).lower().replace("-", "_")
        if name in NOTICES:
            notices += [] if value is False or pair[1] == "false" else [f"--{name} has no effect: {NOTICES[name]}"]
        elif name in ALWAYS:
            problems += [f"--{name} cannot be turned off: {ALWAYS[name]}; leave it out"] if is_off(value) else []
        elif name in NOT_OFFERED:
            problems += [] if is_off(value) else [f"--{name}: {NOT_OFFERED[name]}"]
        elif pair in REFUSED_VALUES:
            problems.append(f"--{typed}={value}: {REFUSED_VALUES[pair]}")
        elif pair in MEANS:
            implied |= MEANS[pair]
        elif ours.setdefault(name, value) != value:
            problems.append(f"--{typed} is given twice, under two of its names (ours is --{name}); give it once")
    return implied | ours
