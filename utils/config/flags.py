"""Every option, once. To add one, add a line: it becomes a flag, a YAML key and a part of every checkpoint.

A default of None is either "off" or is derived in resolve.py, as the help says.
"""

import enum
import json
from typing import Any, NamedTuple

from .kinds import (
    CHAT_TEMPLATES,
    Kind,
    Limited,
    amount,
    choice,
    count,
    datasets,
    divisor,
    fraction,
    jinja,
    layer_names,
    list_of,
    long_string,
    model_args,
    model_name,
    multiplier,
    name_set,
    natural,
    or_auto,
    param_groups,
    path,
    positive,
    share,
    size,
    size_or_zero,
    special_tokens,
    step_set,
    string,
    switch,
    switch_or_auto,
    switch_or_count,
    token_list,
    whole,
)
from .weights import weights
from .yamlfile import read_inline, shown


class Rule(enum.Flag):
    """What a later launch does with an option's saved value. inheritance.py applies these rules."""

    FREE = 0  # a resume takes it over, and may change it
    MODEL = enum.auto()  # --init_from takes it over too
    LAYOUT = enum.auto()  # the saved state is tied to it, so a resume cannot change it
    SHAPE = enum.auto()  # the weights are tied to it: a resume and --init_from take it over, and cannot change it
    LAUNCH = enum.auto()  # it holds for one launch: config.yaml and checkpoints leave it out


class Flag(NamedTuple):
    name: str
    kind: Kind
    default: Any
    help: str
    rule: Rule = Rule.FREE

    @property
    def described(self) -> str:
        if self.default is None or self.default is False:
            return self.help
        return f"{self.help} (default {self.default})"


DATASETS = "wiki", "git", "wt103", "wt2", "ptb", "lm1b", "enwik8", "text8", "plain", "chat"
OPTIMIZERS = "lamb", "fused_lamb", "adam", "adamw", "adamw_8bit", "sgd", "adagrad", "muon"
TOKEN_TYPES = "uint8", "uint16", "uint32", "int32", "int64"
READER_VERSION = 2  # raise it when the same files come to give other tokens, and keep the old way for old runs
PORTABLE_VERSION = 1  # raise it when a rule in portable/ comes to give other bits, and keep the old one for old runs
# Where an entry of --earlier_options ends. A mix counts in batches, of which a step has several after a plateau.
STRETCH_END = "until_step", "until_batch"
SCHEDULERS = "cosine", "constant", "inv_sqrt", "linear", "wsd", "one_cycle"


def _earlier_options(value: Any) -> list[dict[str, Any]] | None:
    """The kind of --earlier_options, which stretches.py explains. It is here because it needs the other flags."""
    entries = read_inline(value)
    if not (isinstance(entries, list) and all(isinstance(e, dict) and "until_step" in e for e in entries)):
        raise ValueError("a list such as '[{until_step: 20, lr: 0.01}]'")
    stretches = [{name: _earlier_value(name, item) for name, item in entry.items()} for entry in entries]
    steps = [stretch["until_step"] for stretch in stretches]
    if steps != sorted(set(steps)):
        raise ValueError("each until_step above the one before")
    return stretches or None


def _earlier_value(name: str, value: Any) -> Any:
    if name in STRETCH_END:
        return count(value)
    if name not in STRETCHED:
        raise ValueError(f"only options that a resume may change and that affect the results, and not {shown(name)}")
    if value in (None, "none") and FLAGS[name].default is None and name != "mix":
        return None
    try:
        value = FLAGS[name].kind(value)
    except ValueError as error:
        raise ValueError(f"as {name} {error}") from None
    return json.dumps(value) if isinstance(value, list) else value  # a config has no room for more nesting


# fmt: off
GROUPS = {
    "Data": [
        Flag("data", path, None, "a file, a folder or a glob (default: Python's standard library source)"),
        Flag("mix", weights, None, "paths and their weights, in place of --data: '{books: 3, code: 1}'"),
        Flag("valid_data", path, None, "validation text (default: the split in --data, else the end of it)"),
        Flag("dataset", choice(*DATASETS), None, "a corpus's layout and conventions: " + ", ".join(DATASETS)),
        Flag("tokenizer", path, None,
             "byte (the default), word, bpe, a .model or tokenizer.json file, or a hub name", Rule.SHAPE),
        Flag("bpe", switch, False, "short for --tokenizer=bpe: train SentencePiece BPE on the corpus"),
        Flag("vocab_size", whole(2), None,
             "for bpe (default 8192), word (default: all words), and ids without --tokenizer", Rule.SHAPE),
        Flag("encoding", string, None, "of files without a BOM (default: utf-8)"),
        Flag("text_field", string, None, "the field or column of records to read (default: text, else input_ids)"),
        Flag("parse_special_tokens", switch, False,
             "read a special token's name in the data, such as <|endoftext|>, as that token", Rule.MODEL | Rule.LAYOUT),
        Flag("token_dtype", choice(*TOKEN_TYPES), None,
             "of a .bin without a header (default: uint16, or uint32 for over 65,536 tokens)"),
        Flag("reader_version", choice(*range(1, READER_VERSION + 1)), None,
             f"how files are read (default {READER_VERSION}); a run keeps the one that it began with", Rule.LAYOUT),
        Flag("cache_dir", path, None, "where token files go (default: samebits in $XDG_CACHE_HOME or ~/.cache)"),
    ],
    "Model": [
        Flag("model", model_name, "xl", "xl, a transformers type such as llama, or FILE.py:NAME", Rule.SHAPE),
        Flag("model_args", model_args, None, "NAME's arguments or the type's config: '{width: 64}'", Rule.SHAPE),
        Flag("max_positions", size, None,
             "the longest input of a transformers type (default: tgt_len, or eval_tgt_len)", Rule.SHAPE),
        Flag("n_layer", Limited(count, 2000), 3, "layers", Rule.SHAPE),
        Flag("n_head", size, 4, "attention heads", Rule.SHAPE),
        Flag("d_head", size, None, "width of a head (default: d_model / n_head)", Rule.SHAPE),
        Flag("d_model", size, 128, "width of the model", Rule.SHAPE),
        Flag("d_embed", size, None, "width of the embedding (default: d_model)", Rule.SHAPE),
        Flag("d_inner", size, None, "width of the feed-forward layer (default: 4 * d_model)", Rule.SHAPE),
        Flag("dropout", fraction, 0.0, "dropout everywhere but on the attention weights", Rule.MODEL),
        Flag("dropatt", fraction, 0.0, "dropout on the attention weights", Rule.MODEL),
        Flag("tgt_len", size, None,
             "tokens in a segment (default 64; with --base_model 512, or its context)", Rule.MODEL | Rule.LAYOUT),
        Flag("mem_len", size_or_zero, None,
             "positions that each layer remembers (default: tgt_len; 0 for attn_type 2)", Rule.MODEL),
        Flag("pre_lnorm", switch, False, "normalise each branch's input instead of its sum", Rule.SHAPE),
        Flag("not_tied", switch, False, "give the softmax weights of its own", Rule.SHAPE),
        Flag("attn_type", choice(0, 2, 4), 0, "positions: 0 relative, 2 absolute (no memory), 4 rotary", Rule.SHAPE),
        Flag("same_length", switch, False, "let every query see mem_len positions at most", Rule.MODEL),
        Flag("clamp_len", whole(-1), -1, "treat greater distances as this one, if it is positive", Rule.MODEL),
        Flag("adaptive", switch, False,
             "adaptive embedding and softmax, with cutoffs that fit the vocabulary", Rule.MODEL),
        Flag("cutoffs", list_of(count), None, "the first token of each tail cluster; implies --adaptive", Rule.SHAPE),
        Flag("div_val", count, 1, "each cluster's embedding is this many times narrower than the last", Rule.SHAPE),
        Flag("activation", choice("relu", "relu2"), "relu", "relu, or relu2 for its square", Rule.SHAPE),
        Flag("qk_norm", switch, False, "normalise queries and keys", Rule.SHAPE),
        Flag("token_shift", Limited(natural, 1000), 0,
             "each layer also reads this many previous positions directly", Rule.SHAPE),
        Flag("layer_embeddings", switch, False,
             "each feed-forward layer has a bias for each token: vocab_size x d_inner more weights", Rule.SHAPE),
    ],
    "Initialisation": [
        Flag("init", choice("normal", "uniform"), "normal",
             "distribution of the initial matrices: normal or uniform", Rule.LAYOUT),
        Flag("init_std", multiplier, 0.02, "standard deviation for --init=normal", Rule.LAYOUT),
        Flag("init_range", multiplier, 0.1, "bound for --init=uniform", Rule.LAYOUT),
        Flag("proj_init_std", multiplier, 0.01, "standard deviation of the embedding's projections", Rule.LAYOUT),
        Flag("zero_init", switch, False, "start each branch's output matrix at zero", Rule.LAYOUT),
    ],
    "Batch": [
        Flag("batch_size", or_auto(size), None,
             "rows in a step over all workers, or auto (default 16; pretrained 4)", Rule.LAYOUT),
        Flag("micro_batch_size", or_auto(size), None, "rows in a forward pass, or auto (default: a worker's share)"),
        Flag("gradient_accumulation_steps", or_auto(size), None, "micro-batches per worker and step (default: auto)"),
        Flag("shuffle", size_or_zero, None,
             "move all rows to new places after this many segments (default: off; a mix: up to 16)", Rule.LAYOUT),
    ],
    "Optimizer": [
        Flag("optim", choice(*OPTIMIZERS), None,
             ", ".join(OPTIMIZERS) + " (default: lamb; fine-tuning: adamw)", Rule.LAYOUT),
        Flag("lr", or_auto(multiplier), None, "peak learning rate, or auto for a range test (default: by optimizer)"),
        Flag("wd", multiplier, 0.0, "weight decay, of norm gains and biases too; --param_groups can spare them"),
        Flag("param_groups", param_groups, None, """wd and lr_scale by name: '[{match: "*norm*", wd: 0}]'"""),
        Flag("mom", fraction, None, "momentum of sgd (default 0) and muon (default 0.9)"),
        Flag("adam_beta1", fraction, None, "decay of the first moment (default 0.9)"),
        Flag("adam_beta2", fraction, None, "decay of the second moment (default 0.999; muon 0.95)"),
        Flag("adam_epsilon", divisor, None, "added to the second moment's root (default 1e-8; LAMB 1e-6)"),
        Flag("clip", amount, 0.25, "clip the global gradient norm to this; 0 for no clipping"),
        Flag("scheduler", choice(*SCHEDULERS), "cosine", ", ".join(SCHEDULERS) + "; wsd is warmup-stable-decay"),
        Flag("warmup_steps", natural, None, "length of the linear warm-up (default 50; one_cycle: 30% of the run)"),
        Flag("warmup_tokens", natural, None, "the same in tokens"),
        Flag("warmup_ratio", share, None, "the same as a part of the run, rounded up to whole steps"),
        Flag("decay_fraction", fraction, None, "the part of the run in which wsd decays (default 0.2)"),
        Flag("eta_min", multiplier, 0.0, "the learning rate that decay ends at"),
        Flag("ema", fraction, None, "evaluate, sample and export a moving average of the weights, with this decay"),
    ],
    "Spikes and plateaus": [
        Flag("spike_threshold", or_auto(amount), None, "a gradient norm this large is a spike; or auto (default: off)"),
        Flag("spike_action", choice("skip", "stop"), "skip", "skip the update, or save and stop"),
        Flag("spike_limit", count, 10, "save and stop after this many spikes in a row"),
        Flag("skip_steps", step_set, None, "these steps read their batch and make no update: 7,9 or 100-120"),
        Flag("loss_watchdog_threshold", positive, None, "save and stop if the training loss stays above this"),
        Flag("loss_watchdog_patience", count, 3, "for this many steps in a row"),
        Flag("reduce_lr_on_plateau", natural, 0, "lower the learning rate at a plateau, this many times at most"),
        Flag("increase_batch_on_plateau", natural, 0, "enlarge the batch at a plateau, this many times at most"),
        Flag("patience", natural, 2, "evaluations without a new best that pass; the next one is a plateau"),
        Flag("lr_factor", fraction, 0.5, "multiplies the learning rate at a plateau"),
        Flag("batch_factor", Limited(whole(2), 1000), 2, "multiplies the segments in a step at a plateau"),
        Flag("early_stop", switch_or_count, False, "end at a plateau with no remedy left; =N: after N bad evaluations"),
    ],
    "Device": [
        Flag("device", string, None, "cpu, mps, cuda or cuda:N (default: cuda:LOCAL_RANK, else cpu)"),
        Flag("threads", Limited(count, 1024), None, "CPU threads for each worker (default: torch's choice)"),
        Flag("fp16", switch, False, "mixed precision in float16, with a loss scale"),
        Flag("bf16", switch_or_auto, False, "mixed precision in bfloat16; =auto: on CUDA only, float16 if need be"),
        Flag("tf32", switch, False, "let CUDA use TensorFloat-32 for float32 matmuls"),
        Flag("static_loss_scale", divisor, None, "a fixed loss scale for --fp16"),
        Flag("dynamic_loss_scale", switch, False, "adapt the loss scale (the default), from the static one if given"),
        Flag("deterministic", switch, True, "strict deterministic kernels; --no_deterministic trades them for speed"),
        Flag("compile", switch, False, "torch.compile the layers"),
        Flag("gradient_checkpointing", switch, False, "recompute each layer in the backward pass, to save memory"),
        Flag("autograd", switch, False, "use plain_loss in place of the chunked loss (the default once it is edited)"),
        Flag("fused_attention", switch, True, "on CUDA, fuse relative_attention (off once that is edited)"),
        Flag("exact_reduce", switch, False, "sum gradients as integers: the same bits on any number of workers"),
        Flag("local", switch, False, "be one process, whatever the environment says", Rule.LAUNCH),
    ],
    "Other machines": [
        Flag("portable", switch, False,
             "slower float32 arithmetic, with the same bits on other machines; implies --exact_reduce", Rule.LAYOUT),
        Flag("portable_version", count, None,
             f"the version of --portable's arithmetic (default {PORTABLE_VERSION})", Rule.LAYOUT),
    ],
    "Length": [
        Flag("max_steps", count, None, "end after this many steps (with no budget given: 1500, or an epoch of chats)"),
        Flag("max_tokens", count, None, "end after this many tokens, rounded up to whole steps"),
        Flag("epochs", Limited(positive, 1e100), None, "end after this many passes over the training data"),
        Flag("max_epoch_batches", count, None, "end each epoch after this many batches", Rule.LAYOUT),
        Flag("stop_at_step", natural, None,
             "save and pause after this step; the schedule does not change", Rule.LAUNCH),
        Flag("stop_after_minutes", amount, None, "save and pause after this long", Rule.LAUNCH),
    ],
    "Run": [
        Flag("config", path, None, "a YAML file of options, or a preset's name; flags override it", Rule.LAUNCH),
        Flag("logdir", path, None, "the run's folder (default: a new one in out/)", Rule.LAUNCH),
        Flag("seed", natural, 1111, "of initialisation, data order, dropout and sampling", Rule.LAYOUT),
        Flag("resume", switch, False,
             "go on from the newest good checkpoint in --logdir, or start if there is none", Rule.LAUNCH),
        Flag("init_from", path, None,
             "take weights, shape and tokenizer from a run, a checkpoint, a weights file or a peft adapter"),
        Flag("load_state_fn", path, None, "go on from this state file, with the options given now", Rule.LAUNCH),
        Flag("branch_from", path, None,
             "start a new run from this one's state after --at_step, with its options", Rule.LAUNCH),
        Flag("at_step", natural, None,
             "for --branch_from, --replay and --inspect; it needs no checkpoint", Rule.LAUNCH),
        Flag("save_state_fn", path, None, "also write the last state to this file", Rule.LAUNCH),
        Flag("earlier_options", _earlier_options, None,
             "what resumes have changed, as config.yaml has it: '[{until_step: 20, lr: 0.01}]'"),
        Flag("save_interval", natural, 0, "steps between checkpoints; 0 for none"),
        Flag("saves_per_epoch", count, None, "sets --save_interval by the length of an epoch"),
        Flag("save_minutes", amount, 10.0, "minutes between checkpoints; 0 for none"),
        Flag("keep", natural, 3, "newest checkpoints to keep (two at least) beside the best; 0 keeps all"),
        Flag("log_interval", natural, 100, "steps between printed lines; metrics.jsonl has every step"),
        Flag("verbose_log_steps", natural, 0, "also print each of the first N steps"),
        Flag("eval_interval", natural, 500, "steps between evaluations; 0 for the final one only"),
        Flag("evals_per_epoch", count, None, "sets --eval_interval by the length of an epoch"),
        Flag("eval_tgt_len", size, None, "tgt_len in evaluation (default: as in training)"),
        Flag("eval_mem_len", size_or_zero, None, "mem_len in evaluation (default: as in training)"),
        Flag("eval_batch_size", or_auto(size), None, "rows in an evaluation pass, or auto (default: the micro-batch)"),
        Flag("max_eval_steps", natural, 0, "segments of each row that an evaluation reads; 0 for all"),
        Flag("check_model", switch, True, "before step 1, check the model's shapes and that it sees no later token"),
        Flag("profile", switch, False, "write a torch profiler trace of a few steps to the run's folder", Rule.LAUNCH),
    ],
    "Weights & Biases": [
        Flag("wandb_project", string, None, "also log metrics and options to this project"),
        Flag("wandb_entity", string, None, "the project's user or team (default: wandb's own setting)"),
        Flag("wandb_name", string, None, "the run's name there (default: its folder's)"),
        Flag("wandb_mode", choice("online", "offline"), None, "online or offline (default: wandb's own setting)"),
    ],
    "Fine-tuning": [
        Flag("base_model", path, None,
             "a causal language model's hub name or folder, in place of Transformer-XL", Rule.MODEL),
        Flag("model_revision", string, None, "its branch, tag or commit on the hub (default: main)", Rule.MODEL),
        Flag("model_config", model_args, None,
             "fields that replace those of its config: '{output_router_logits: true}'", Rule.MODEL),
        Flag("trust_remote_code", switch, False,
             "run the Python code that comes with it; never saved with the run", Rule.LAUNCH),
        Flag("adapter", choice("lora", "qlora"), None,
             "lora, or qlora on a 4-bit base (default: train every weight)", Rule.SHAPE),
        Flag("lora_r", size, None, "the adapter's rank (default 8)", Rule.SHAPE),
        Flag("lora_alpha", Limited(positive, 1e30), None,
             "the update is scaled by lora_alpha / lora_r (default 16)", Rule.SHAPE),
        Flag("lora_dropout", fraction, None, "dropout on the adapter's input (default 0)"),
        Flag("lora_target_modules", layer_names, None,
             "layers to adapt, or a regular expression (default: all linear ones but the head)", Rule.SHAPE),
        Flag("lora_modules_to_save", name_set, None, "layers to train whole beside the adapter", Rule.SHAPE),
        Flag("legacy_layers", switch, False,
             "also train vision towers and the fused experts that peft picks; set for older runs", Rule.SHAPE),
        Flag("load_in_8bit", switch, False, "keep the base's linear layers as int8", Rule.MODEL),
        Flag("load_in_4bit", switch, False, "keep them as NF4", Rule.MODEL),
        Flag("relora_steps", count, None, "ReLoRA: merge the adapter and start a new one after this many steps"),
        Flag("relora_warmup_steps", natural, None, "steps in which the rate returns after a restart (default 10)"),
        Flag("relora_anneal_steps", natural, None, "steps in which it falls before one (default 1)"),
        Flag("relora_prune_ratio", share, None, "the part of each moment that a restart zeroes (default 0.9)"),
        Flag("relora_cpu_offload", switch, False, "keep the float32 weights that ReLoRA merges into on the CPU"),
    ],
    "Chats": [
        Flag("datasets", datasets, None, "a list of {path, split, ...}; --data=FILE --dataset=chat is short for one"),
        Flag("val_set_size", amount, None, "the part of the chats to hold out, or their number (default 0.05)"),
        Flag("chat_template", choice(*CHAT_TEMPLATES), None,
             "tokenizer_default, chatml or alpaca (default: the tokenizer's; alpaca for data sets of that type)",
             Rule.MODEL | Rule.LAYOUT),
        Flag("chat_template_jinja", jinja, None, "your own template, or a file with it", Rule.MODEL | Rule.LAYOUT),
        Flag("eot_tokens", token_list, None,
             "tokens that end a turn (default: found in the template)", Rule.MODEL | Rule.LAYOUT),
        Flag("train_on_inputs", switch, False, "train on every token of a chat, not only on answers", Rule.LAYOUT),
        Flag("special_tokens", special_tokens, None, "tokens to set, such as '{pad_token: <pad>}'", Rule.LAYOUT),
        Flag("add_tokens", token_list, None, "ordinary tokens to add to the vocabulary", Rule.LAYOUT),
        Flag("sample_packing", switch, False, "put several chats in a row", Rule.LAYOUT),
        Flag("pad_to_sequence_len", switch, False, "pad every row to tgt_len, not only to the batch's longest"),
    ],
    "Sampling and scoring": [
        Flag("max_new_tokens", natural, None, "length of generated text (default 500; a run's samples: 100)"),
        Flag("temperature", amount, 0.8, "0 always takes the likeliest token"),
        Flag("top_k", natural, 0, "draw from this many likeliest tokens; 0 for all"),
        Flag("top_p", positive, 1.0, "draw from the likeliest tokens that hold this much probability"),
        Flag("token_losses", path, None,
             "with --eval: write each validation token's loss to this .npy or .jsonl file", Rule.LAUNCH),
        Flag("tasks", list_of(string), None, "with --eval: run these tasks of lm-evaluation-harness", Rule.LAUNCH),
        Flag("tasks_dir", path, None, "a folder with task files of your own", Rule.LAUNCH),
    ],
    "Instead of training": [
        Flag("prepare", switch, False, "build the token cache and print the corpus's statistics", Rule.LAUNCH),
        Flag("eval", switch, False, "score --data with the model of --init_from, or of --logdir", Rule.LAUNCH),
        Flag("generate", long_string, None, "continue this prompt with the model of --init_from", Rule.LAUNCH),
        Flag("export", path, None, "write the model of --init_from to this folder, as safetensors", Rule.LAUNCH),
        Flag("merge_lora", switch, False,
             "export the model of --logdir, or --init_from, to the folder merged in it", Rule.LAUNCH),
        Flag("verify_resume", switch, False, "check that this code and these options resume bit for bit", Rule.LAUNCH),
        Flag("replay", path, None, "compute this run again, and find the first step that differs", Rule.LAUNCH),
        Flag("inspect", path, None, "show the rows, gradients and update of this run's --at_step", Rule.LAUNCH),
        Flag("compare", list_of(path), None, "RUN RUN...: where runs part, and how they differ", Rule.LAUNCH),
        Flag("plot", list_of(path), None,
             "RUN...: draw the runs' curves to plot.png (in --logdir, if given)", Rule.LAUNCH),
    ],
}
# fmt: on

FLAGS = {flag.name: flag for flags in GROUPS.values() for flag in flags}


def names(*groups: str) -> tuple[str, ...]:
    return tuple(flag.name for group in groups for flag in GROUPS[group])


def ruled_by(rule: Rule) -> tuple[str, ...]:
    return tuple(name for name, flag in FLAGS.items() if flag.rule & rule)


ONE_LAUNCH = ruled_by(Rule.LAUNCH)
SHAPE = ruled_by(Rule.SHAPE)
LAYOUT = ruled_by(Rule.LAYOUT)
COMMANDS = names("Instead of training")
REVISITS = "branch_from", "replay", "inspect"  # each names a run, and computes some of its steps again
# The options whose earlier values a run remembers: those that may change, but for places, saving and printing.
_NOT_STRETCHED = {
    *(name for name in names("Data") if name != "mix"),
    *names("Weights & Biases"),
    *("datasets", "base_model", "model_revision", "init_from", "device", "earlier_options"),
    *("save_interval", "saves_per_epoch", "save_minutes", "keep", "log_interval", "verbose_log_steps", "check_model"),
    "gradient_accumulation_steps",  # it acts through micro_batch_size
}
STRETCHED = tuple(name for name in FLAGS if name not in {*ONE_LAUNCH, *SHAPE, *LAYOUT, *_NOT_STRETCHED})
BUDGETS = "max_steps", "max_tokens", "epochs"
TUNABLE = "batch_size", "micro_batch_size", "eval_batch_size", "lr"  # these may be `auto`
# Giving one of a set replaces whatever an earlier source gave of that set.
DATA = "data", "datasets", "mix"
WARMUPS = "warmup_steps", "warmup_tokens", "warmup_ratio"
PER_EPOCH = {"saves_per_epoch": "save_interval", "evals_per_epoch": "eval_interval"}
ALTERNATIVES = (
    *(BUDGETS, WARMUPS, DATA, *PER_EPOCH.items()),
    *(("fp16", "bf16"), ("tokenizer", "bpe"), ("chat_template", "chat_template_jinja")),
)
# Unsetting one of these also drops the options with its prefix that an earlier source gave.
FEATURES = {"adapter": "lora_", "relora_steps": "relora_", "wandb_project": "wandb_"}
