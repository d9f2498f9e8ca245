"""What the options of the original Transformer-XL and of axolotl do here. None of it shows in --help.

Those that are flags of ours already are in flags.py. A key with * stands for all that it matches.
"""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from ..errors import log
from .flags import CHAT_TEMPLATES, FLAGS
from .kinds import OFF, ON, fraction
from .yamlfile import shown

# 1. Keys that take effect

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
    "cosine_min_lr_ratio": "min_lr_ratio",
    "weight_decay": "wd",
    "max_grad_norm": "clip",
    "adam_eps": "adam_epsilon",
    "save_steps": "save_interval",
    "eval_steps": "eval_interval",
    "logging_steps": "log_interval",
    "save_total_limit": "keep",
    "early_stopping_patience": "early_stop",
    "revision_of_model": "model_revision",
    "overrides_of_model_config": "model_config",
    "tokens": "add_tokens",
    "lora_model_dir": "init_from",
    "auto_resume_from_checkpoints": "resume",
}

# (option, *values) -> the options that each stands for. Values are looked up in lower case, with - as _: -1 is "_1".
MEANS: dict[tuple[str, ...], dict[str, Any]] = {
    ("max_eval_steps", "_1"): {"max_eval_steps": 0},
    ("d_embed", "_1"): {"d_embed": None},
    ("relora_steps", "0"): {"relora_steps": None},
    ("spike_threshold", "off"): {"spike_threshold": None},
    ("scheduler", "dev_perf"): {"scheduler": "constant", "reduce_lr_on_plateau": 1000},
    ("scheduler", "warmup_stable_decay"): {"scheduler": "wsd"},
    ("scheduler", "constant_with_warmup"): {"scheduler": "constant"},
    ("optim", "adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"): {"optim": "adamw"},
    ("optim", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"): {"optim": "adamw_8bit"},
    ("gradient_checkpointing", "offload", "offload_disk"): {"gradient_checkpointing": True},
    ("lora_target_modules", "all_linear"): {"lora_target_modules": None},
    ("save_strategy", "epoch"): {"saves_per_epoch": 1},
    ("save_strategy", "no"): {"save_interval": 0},
    ("save_strategy", "steps", "best"): {},  # the best checkpoint is always kept
    ("eval_strategy", "epoch"): {"evals_per_epoch": 1},
    ("eval_strategy", "no"): {"eval_interval": 0},
    ("eval_strategy", "steps"): {},
}
_MEANS = {(name, value): means for (name, *values), means in MEANS.items() for value in values}
# A switch -> the option and the value that it stands for, over the job's own value.
_SWITCHES = {"lora_target_linear": ("lora_target_modules", None), "float16": ("fp16", True), "bfloat16": ("bf16", True)}
_REWRITTEN = *_SWITCHES, "plugins", "use_wandb", "save_strategy", "eval_strategy"  # by _rewrite(), or by MEANS

# 2. Keys that change nothing that is learnt

_TORCHRUN = "for several GPUs, launch with: torchrun --nproc_per_node=N train.py ..."
NOTICES = {
    "cuda": "a GPU is used whenever there is one; --device chooses",
    "multi_gpu": _TORCHRUN,
    "gpu0_bsz": _TORCHRUN,
    "save_safetensors": "models are always written as safetensors",
    "use_tensorboard": "TensorBoard's files are always written",
}
# fmt: off
WITHOUT_EFFECT = (  # these share one notice
    # kernels
    "attn_implementation", "flash_attention", "xformers_attention", "sdp_attention", "eager_attention",
    "flex_attention", "flex_attn_compile_kwargs", "flash_attn_*", "flash_optimum", "gemma4_hybrid_attn_impl",
    "liger_*", "cut_cross_entropy", "chunked_cross_entropy*", "*_kernel", "use_kernels", "experts_implementation",
    "use_scattermoe", "use_sonicmoe", "llama4_linearized_experts", "torch_compile", "torch_compile_*",
    "resize_token_embeddings_to_32x", "ddp_*", "eval_sample_packing",
    # where tensors are stored, caches and loaders
    "activation_offloading", "gradient_checkpointing_kwargs", "tiled_mlp*", "low_cpu_mem_usage", "device_map",
    "experimental_skip_move_to_device", "dataset_prepared_path", "dataset_num_proc", "dataset_processes",
    "dataloader_*", "save_only_model", "base_model_ignore_patterns", "hf_use_auth_token", "strict", "debug",
    # classes, which the base's own files name
    "model_type", "tokenizer_type", "tokenizer_use_fast", "lora_fan_in_fan_out",
)
_KERNEL_PLUGINS = "LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin"

# 3. Keys that are refused, unless their value turns them off

REFUSED = {
    "extended context is not offered; use --mem_len": ("ext_len",),
    "sampled softmax is not offered; use --adaptive": ("sample_softmax",),
    "varying lengths and noisy embeddings are not offered; leave it out": ("varlen", "neftune_noise_alpha"),
    f"sharding and Ray are not offered; {_TORCHRUN}": (
        "fsdp", "fsdp_config", "fsdp_*", "deepspeed", "dp_*", "*_parallel_size", "use_ray", "ray_*",
    ),
    "preference tuning, RL, distillation and diffusion are not offered; only the next token is learnt": (
        "rl", "rl_*", "trl", "dpo_*", "kto_*", "orpo_*", "simpo_*", "vllm", "reward_model", "process_reward_model",
        "kd_*", "diffusion",
    ),
    "this quantisation is not offered; use --bf16, or --load_in_4bit on an unquantised base": (
        "qat", "quantization", "fp8", "fp8_*", "nvfp4_*", "dsv4_fp4_*", "gptq", "load_4bit", "quantize_moe_experts",
        "model_quantization_config", "model_quantization_config_kwargs", "bnb_config_kwargs",
    ),
    "rank-stabilised scaling is not offered; multiply lora_alpha by sqrt(lora_r)": ("peft_use_rslora",),
    "this variant of LoRA is not offered; leave it out": (
        "peft", "peft_*", "loraplus_*", "lora_*_pattern", "lora_target_parameters",
    ),
    "freezing is not offered; use --adapter, or lr_scale: 0 in --param_groups": ("unfrozen_parameters", "lisa_*"),
    "this shape of schedule is not offered; see --scheduler, and --min_lr_ratio for the final rate": (
        "cosine_constant_lr_ratio", "lr_quadratic_warmup", "lr_scheduler_kwargs",
    ),
    "a tokenizer other than the base's own is not offered; leave it out": (
        "tokenizer_config", "tokenizer_legacy", "tokenizer_use_mistral_common", "added_tokens_overrides",
    ),
    "training on images or audio is not offered": ("processor_type", "image_*", "is_multimodal"),
    "sorting and filtering the data are not offered; do that beforehand": (
        "group_by_length", "curriculum_sampling", "dataset_exact_deduplication", "min_sample_len",
    ),
    "streaming is not offered; give the text as --data": ("pretraining_dataset", "streaming"),
    "separate test data sets are not offered; give the held-out chats as --valid_data": ("test_datasets",),
    "a Trainer's checkpoint cannot be resumed; --init_from takes its adapter": ("resume_from_checkpoint",),
    "this logging is not offered; --wandb_project, TensorBoard and metrics.jsonl get losses and options": (
        "do_causal_lm_eval", "eval_causal_lm_metrics", "eval_table_size", "eval_max_new_tokens",
        "wandb_watch", "wandb_log_model", "wandb_run_id", "wandb_*", "use_swanlab", "swanlab_*",
        "use_otel_metrics", "otel_*", "use_mlflow", "mlflow_*", "use_comet", "comet_*", "trackio_*",
    ),
    "hub uploads are not offered; --export writes a folder that you can upload": (
        "hub_model_id", "hub_strategy", "push_to_hub", "push_to_hub_model_id", "push_dataset_to_hub",
    ),
    "this old key was replaced by --sample_packing, with --sequence_len": ("max_packed_sequence_len",),
}
# fmt: on

_REASONS = {key: reason for reason, keys in REFUSED.items() for key in keys}
# These are accepted as flags too. What only a key with * matches is accepted in a config only.
KNOWN = tuple(key for key in (*RENAMED, *NOTICES, *_REASONS, *WITHOUT_EFFECT, *_REWRITTEN) if "*" not in key)


def _key_for(name: str, keys: Iterable[str]) -> str | None:
    """The first key that matches a name, unless the name is a flag of ours."""
    return None if name in FLAGS else next((key for key in keys if fnmatchcase(name, key)), None)


def _is_off(value: Any) -> bool:
    return str(value).lower() in OFF or value in (None, "-1", [], {})


def translate(given: dict[str, Any], problems: list[str]) -> dict[str, Any]:
    """The same options under our names. A given option wins over one that a value only implies."""
    ours: dict[str, Any] = {}
    implied: dict[str, Any] = {}
    idle: list[str] = []  # accepted, without effect
    refused: dict[str, list[str]] = {}  # reason -> flags
    for typed, value in _rewrite(given, problems, idle).items():
        name, word = RENAMED.get(typed, typed), str(value).lower().replace("-", "_")
        if name in NOTICES:
            log.info(f"--{name} changes nothing: {NOTICES[name]}")
        elif key := _key_for(name, _REASONS):
            if not _is_off(value):
                refused.setdefault(_REASONS[key], []).append(f"--{shown(name)}")
        elif _key_for(name, WITHOUT_EFFECT):
            idle.append(shown(name))
        elif (name, word) in _MEANS:
            implied |= _MEANS[name, word]
            if word.startswith(("paged", "offload")):
                idle.append(f"the paging of {word}")
        elif (name, word) == ("optim", "adamw_torch_4bit"):
            problems.append(f"--{typed}={value}: 4-bit moments are not offered; use adamw_8bit")
        elif name in _REWRITTEN:
            expected = "true or false" if name in _SWITCHES else "steps, epoch or no"
            problems.append(f"--{name}={shown(value)}: expected {expected}")
        elif ours.setdefault(name, value) != value:
            problems.append(f"--{typed} is given twice, under two of its names (ours is --{name}); give it once")
    problems += [f"{', '.join(flags)}: {reason}" for reason, flags in refused.items()]
    if idle:
        log.info(f"no effect here, as they only choose kernels, classes or where things are stored: {', '.join(idle)}")
    return implied | ours


def _rewrite(job: dict[str, Any], problems: list[str], idle: list[str]) -> dict[str, Any]:
    """The job, with the keys whose meaning depends on their value rewritten. `idle` collects what has no effect."""
    job = dict(job)
    for key, (name, value) in _SWITCHES.items():
        if str(job.get(key)).lower() in ON + OFF:
            is_off = _is_off(job.pop(key))
            job |= {} if is_off else {name: value}
    with suppress(ValueError):  # a bad value is refused later
        if fraction(job.get("warmup_steps")) > 0 and "warmup_ratio" not in job:
            job["warmup_ratio"] = job.pop("warmup_steps")
    if isinstance(job.get("tokens"), dict) and "special_tokens" not in job:  # an old name of special_tokens
        job["special_tokens"] = job.pop("tokens")

    if "use_wandb" in job:
        if _is_off(job.pop("use_wandb")):
            job = {key: value for key, value in job.items() if not key.startswith("wandb_")} | {"wandb_project": None}
        elif not job.get("wandb_project"):
            problems.append("--use_wandb: name the project beside it, with --wandb_project")

    if not _is_off(plugins := job.pop("plugins", None)):
        names = [path.rpartition(".")[2] for path in re.findall(r"[\w.]+", str(plugins))]
        idle += [name for name in names if name in _KERNEL_PLUGINS]
        if others := [name for name in names if name not in _KERNEL_PLUGINS]:
            problems.append(f"--plugins: {', '.join(others)} is not offered; leave it out")

    template = str(job.get("chat_template")).lower()
    is_ours_or_typo = difflib.get_close_matches(template, (*CHAT_TEMPLATES, "none"), cutoff=0.8)
    if template == "jinja" and job.get("chat_template_jinja"):
        del job["chat_template"]
    elif re.fullmatch(r"\w{1,60}", template) and not is_ours_or_typo:
        job |= {"chat_template": "tokenizer_default", "template_family": template}
    return job


def unknown(name: str, where: str) -> str:
    """The problem with a name that is neither ours nor another trainer's."""
    nearest = difflib.get_close_matches(shown(name), [*FLAGS, *RENAMED], n=1)
    hint = f"did you mean --{nearest[0]}?" if nearest else "--help lists the options"
    return f"unknown {where}: {hint}"
