"""Every option, once. To add one, add a line: it becomes a flag, a YAML key and a part of every checkpoint.

A line is Flag(name, kind of value, default, help, rule). A default of None means "off", or that resolve.py
derives the value; the help says which.
"""

import enum
import json
from typing import Any, NamedTuple

from . import kinds
from .code import is_code, or_code
from .kinds import Limited, amount, choice, count, fraction, multiplier, natural, path, positive, size, string, switch
from .yamlfile import shown


class Rule(enum.Flag):
    """What a later launch does with an option's saved value. inheritance.py applies these rules."""

    FREE = 0  # a resume inherits it, and may change it
    MODEL = enum.auto()  # --init_from inherits it too
    LAYOUT = enum.auto()  # the saved state depends on it, so a resume cannot change it
    SHAPE = enum.auto()  # the weights depend on it: a resume and --init_from inherit it, and cannot change it
    LAUNCH = enum.auto()  # it holds for one launch: config.yaml and checkpoints leave it out


class Flag(NamedTuple):
    name: str
    kind: kinds.Kind
    default: Any
    help: str
    rule: Rule = Rule.FREE

    @property
    def is_switch(self) -> bool:
        return self.kind in (switch, kinds.switch_or_auto, kinds.switch_or_count)

    @property
    def described(self) -> str:
        is_off = self.default is None or self.default is False
        return self.help if is_off else f"{self.help} (default {self.spelt(self.default)})"

    @property
    def unset(self) -> str:
        """The flag that overrides a config's or a run's value with the default."""
        return f"--{self.name}={self.default}".lower()

    def spelt(self, value: Any) -> Any:
        return kinds.POSITIONS.get(value, value) if self.kind is kinds.positions else value


DATASETS = "wiki", "git", "wt103", "wt2", "ptb", "lm1b", "enwik8", "text8", "plain", "chat"
LAMBS = "lamb", "fused_lamb"
ADAMS = "adam", "adamw", "adamw_8bit"
OPTIMIZERS = "lamb", "fused_lamb", "adam", "adamw", "adamw_8bit", "sgd", "adagrad", "muon"
SCHEDULERS = "cosine", "constant", "inv_sqrt", "linear", "wsd", "one_cycle"
TOKEN_TYPES = "uint8", "uint16", "uint32", "int32", "int64"
CHAT_TEMPLATES = "tokenizer_default", "chatml", "alpaca"

# If an edit changes the tokens that files give, or the bits that portable/ gives, raise the version,
# and keep the old code for the runs that have the old number.
READER_VERSION = 2
PORTABLE_VERSION = 1

FORMAT = 4  # of checkpoints, records and exports. If a default changes, raise it, and see stored/migrate.py.

# The keys that say where an entry of --earlier_options ends. --mix needs the batch's number,
# which runs ahead of the step's once --increase_batch_on_plateau has acted.
STRETCH_END = "until_step", "until_batch"


def _structured(kind: str) -> kinds.Kind:
    """A kind in structures.py, which is imported once such an option has a value. Most runs have none."""

    def convert(value: Any) -> Any:
        from . import structures

        return getattr(structures, kind)(value)

    return convert


def _earlier_options(value: Any) -> list[dict[str, Any]] | None:
    """The kind of --earlier_options, which stretches.py explains. It is here because it needs the other flags."""
    from .yamlreader import read_inline

    entries = read_inline(value)
    if not isinstance(entries, list) or not all(isinstance(each, dict) and "until_step" in each for each in entries):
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
    if is_code(value):
        raise ValueError("only built-in schedules, since a run keeps one of your own to its end")
    if value in (None, "none") and FLAGS[name].default is None and name != "mix":
        return None
    value = kinds.reworded(FLAGS[name].kind, value, f"as {name} ")
    return json.dumps(value) if isinstance(value, list) else value  # as launches.jsonl has stored lists


# fmt: off
GROUPS = {
    "Data": [
        Flag("data", or_code(path), None,
             "the text, as a file, a folder or a glob, or a task as FILE.py:NAME (default: Python's standard library)"),
        Flag("data_args", _structured("arguments"), None, "arguments of your own task: '{digits: 3}'", Rule.LAYOUT),
        Flag("mix", _structured("weights"), None,
             "several data paths, each with its share of the tokens, in place of --data: '{books: 3, code: 1}'"),
        Flag("valid_data", path, None, "validation text (default: the validation split of --data, or its last 5%)"),
        Flag("dataset", choice(*DATASETS), None, "read --data by these conventions: " + ", ".join(DATASETS)),
        Flag("tokenizer", path, None,
             "byte (the default), word, bpe, a SentencePiece .model file, a tokenizer.json, or a hub name", Rule.SHAPE),
        Flag("eos_token", string, None,
             "what ends a document, with a tokenizer.json: a token, newline or guess (default: its own)", Rule.SHAPE),
        Flag("bpe", switch, False, "short for --tokenizer=bpe: train SentencePiece BPE on the corpus"),
        Flag("vocab_size", kinds.whole(2), None,
             "size of the vocabulary: for bpe (default 8192), word (default: all), token files or a task", Rule.SHAPE),
        Flag("encoding", kinds.encoding, None, "encoding of text files that have no byte order mark (default: utf-8)"),
        Flag("text_field", string, None, "the JSON field or table column to read (default: text, or else input_ids)"),
        Flag("parse_special_tokens", switch, False,
             "read a special token's name in the data, such as <|endoftext|>, as that token", Rule.MODEL | Rule.LAYOUT),
        Flag("token_dtype", choice(*TOKEN_TYPES), None,
             "integer type of a .bin file without a header (default: uint16, or uint32 for over 65,536 tokens)"),
        Flag("reader_version", choice(*range(1, READER_VERSION + 1)), None,
             f"version of the rules that turn files into tokens (default {READER_VERSION}; old runs keep theirs)",
             Rule.LAYOUT),
        Flag("cache_dir", path, None, "folder for tokenized text (default: samebits in $XDG_CACHE_HOME or ~/.cache)"),
    ],
    "Model": [
        Flag("model", or_code(kinds.model_type), "xl",
             "xl for Transformer-XL, gpt, a transformers type such as llama, or your own as FILE.py:NAME", Rule.SHAPE),
        Flag("model_args", _structured("arguments"), None,
             "arguments of your own model, or fields of a transformers config: '{width: 64}'", Rule.SHAPE),
        Flag("pass_targets", switch, True, "pass the targets to your model's forward if it takes them", Rule.LAYOUT),
        Flag("keep_eval_mode", switch, True, "a frozen part that your model puts in eval() stays there", Rule.LAYOUT),
        Flag("max_positions", size, None,
             "context length of a transformers type (default: the larger of --tgt_len and --eval_tgt_len)", Rule.SHAPE),
        Flag("n_layer", Limited(count, 2000), 3, "number of layers", Rule.SHAPE),
        Flag("n_head", size, 4, "number of attention heads", Rule.SHAPE),
        Flag("d_head", size, None, "width of a head (default: d_model / n_head)", Rule.SHAPE),
        Flag("d_model", size, 128, "width of the model", Rule.SHAPE),
        Flag("d_embed", size, None, "width of the embedding (default: d_model)", Rule.SHAPE),
        Flag("d_inner", size, None, "width of the feed-forward layer (default: 4 * d_model)", Rule.SHAPE),
        Flag("dropout", fraction, 0.0, "dropout everywhere but on the attention weights", Rule.MODEL),
        Flag("dropatt", fraction, 0.0, "dropout on the attention weights", Rule.MODEL),
        Flag("tgt_len", size, None,
             "sequence length of a row (default 64; with --base_model, up to 512)", Rule.MODEL | Rule.LAYOUT),
        Flag("mem_len", kinds.size_or_zero, None,
             "earlier positions that Transformer-XL attends to (default: --tgt_len; 0 if absolute)", Rule.MODEL),
        Flag("pre_lnorm", switch, False, "LayerNorm before each sublayer, not after its residual sum", Rule.SHAPE),
        Flag("not_tied", switch, False, "do not tie the output layer's weights to the embedding", Rule.SHAPE),
        Flag("attn_type", kinds.positions, 0, "positions: relative, absolute (no memory) or rotary", Rule.SHAPE),
        Flag("same_length", switch, False, "each token attends to at most the last --mem_len positions", Rule.MODEL),
        Flag("clamp_len", kinds.whole(-1), -1, "if positive, clamp relative distances to this", Rule.MODEL),
        Flag("adaptive", switch, False, "adaptive embedding and softmax, with automatic cutoffs", Rule.MODEL),
        Flag("cutoffs", kinds.list_of(count), None,
             "token ids at which the adaptive softmax's clusters begin; implies --adaptive", Rule.SHAPE),
        Flag("div_val", count, 1, "each adaptive cluster is this many times narrower than the last", Rule.SHAPE),
        Flag("activation", choice("relu", "relu2"), "relu", "feed-forward: relu, or its square relu2", Rule.SHAPE),
        Flag("qk_norm", switch, False, "normalise queries and keys", Rule.SHAPE),
        Flag("token_shift", Limited(natural, 1000), 0,
             "each layer adds a learnt mix of this many previous positions to its residual stream", Rule.SHAPE),
        Flag("layer_embeddings", switch, False,
             "add a learnt bias per token to each feed-forward layer: vocab_size x d_inner more weights", Rule.SHAPE),
        Flag("bigram_rows", kinds.size_or_zero, 0,
             "add to each input a learnt vector for its last two tokens, from a hash table of this many", Rule.SHAPE),
        Flag("copy_len", Limited(natural, 100_000), 0,
             "look this far back for the last tokens, and add to each input what followed them there", Rule.SHAPE),
    ],
    "Initialisation": [
        Flag("init", choice("normal", "uniform"), "normal", "normal or uniform initial matrices", Rule.LAYOUT),
        Flag("init_std", multiplier, None,
             "standard deviation for --init=normal (default: 0.7 / sqrt(d_model); transformers: 0.02)", Rule.LAYOUT),
        Flag("init_range", multiplier, 0.1, "--init=uniform draws between minus this and this", Rule.LAYOUT),
        Flag("proj_init_std", multiplier, 0.01, "standard deviation of d_embed -> d_model projections", Rule.LAYOUT),
        Flag("zero_init", switch, False, "start the output matrices of attention and feed-forward at 0", Rule.LAYOUT),
        Flag("init_by_name", switch, True,
             "draw Transformer-XL's tensors by name, and your imports' draws apart; off: in one stream", Rule.LAYOUT),
    ],
    "Batch": [
        Flag("batch_size", kinds.size_or_auto, None,
             "rows (sequences) in a step, over all workers, or auto (default 16; with --base_model 4)", Rule.LAYOUT),
        Flag("micro_batch_size", kinds.size_or_auto, None,
             "rows in one forward pass, or auto (default: all of a worker's rows)"),
        Flag("gradient_accumulation_steps", kinds.size_or_auto, None,
             "micro-batches that each worker computes in a step (default: derived from the two sizes)"),
        Flag("shuffle", kinds.size_or_zero, None,
             "a row jumps to a new place after this many batches; 0 for never (default 16; no memory: 1)", Rule.LAYOUT),
    ],
    "Optimizer": [
        Flag("optim", or_code(choice(*OPTIMIZERS)), None,
             ", ".join(OPTIMIZERS) + ", FILE.py:NAME or module:NAME (default: lamb; fine-tuning: adamw)", Rule.LAYOUT),
        Flag("optim_args", _structured("arguments"), None, "arguments of your own optimizer: '{betas: [0.9, 0.99]}'"),
        Flag("lr", Limited(kinds.or_auto(amount), multiplier.most), None,
             "peak learning rate, or auto to find one with a range test (default: depends on --optim)"),
        Flag("wd", multiplier, 0.0, "weight decay, which spares gains and biases"),
        Flag("decay_all", switch, None,
             "decay gains and biases too; lamb, muon and --exact_reduce also count a missing grad as 0", Rule.LAYOUT),
        Flag("param_groups", _structured("param_groups"), None,
             """wd and lr_scale for the parameters whose names match a glob: '[{match: "*norm*", wd: 0}]'"""),
        Flag("mom", fraction, None, "momentum of sgd (default 0) and muon (default 0.9)"),
        Flag("adam_beta1", fraction, None, "decay of the first moment in Adam and LAMB (default 0.9; lamb 0.8)"),
        Flag("adam_beta2", fraction, None, "decay of the second moment (default 0.999; lamb and muon 0.95)"),
        Flag("adam_epsilon", kinds.divisor, None, "added to the second moment's square root (default 1e-8; LAMB 1e-6)"),
        Flag("lamb_floor", multiplier, 3.0, "LAMB takes a tensor's norm as at least this, so that it can grow from 0"),
        Flag("muon_matrices", choice("linear", "all"), "linear",
             "the blocks' matrices that Muon takes: those of linear maps, or all 2-D tensors", Rule.LAYOUT),
        Flag("clip", amount, 1.0, "clip the global gradient norm to this; 0 for no clipping"),
        Flag("scheduler", or_code(choice(*SCHEDULERS)), "linear",
             ", ".join(SCHEDULERS) + ", or your own as FILE.py:NAME; wsd is warmup-stable-decay"),
        Flag("warmup_steps", natural, None,
             "steps of warm-up (default: a tenth of the run, up to 50; constant 10; inv_sqrt 50; one_cycle 30%)"),
        Flag("warmup_tokens", natural, None, "length of the warm-up in tokens"),
        Flag("warmup_ratio", kinds.share, None, "length of the warm-up as a fraction of the run, rounded up to steps"),
        Flag("decay_fraction", fraction, None, "the last fraction of the run, in which wsd decays (default 0.2)"),
        Flag("min_lr_ratio", kinds.share, None, "the learning rate at the end of the decay, as a share of --lr"),
        Flag("eta_min", multiplier, 0.0, "the same as an absolute rate"),
        Flag("ema", fraction, None, "evaluate, sample and export a moving average of the weights, with this decay"),
    ],
    "Spikes and plateaus": [
        Flag("spike_threshold", kinds.or_auto(amount), None,
             "a step whose gradient norm reaches this is a spike; auto is 4 times the recent median (default: off)"),
        Flag("spike_action", choice("skip", "stop"), "skip", "at a spike: skip the update, or stop after saving"),
        Flag("spike_limit", count, 10, "save and stop after this many spikes in a row"),
        Flag("skip_steps", kinds.step_set, None, "these steps read their batch and make no update: 7,9 or 100-120"),
        Flag("loss_watchdog_threshold", positive, None, "save and stop if the training loss stays above this"),
        Flag("loss_watchdog_patience", count, 3, "steps in a row that the loss must stay above the watchdog's limit"),
        Flag("reduce_lr_on_plateau", natural, 0, "lower the learning rate at a plateau, this many times at most"),
        Flag("increase_batch_on_plateau", natural, 0,
             "enlarge the batch at a plateau, this many times at most; tried before lowering the rate"),
        Flag("patience", natural, 2, "a plateau is more than this many evaluations in a row with no new best loss"),
        Flag("lr_factor", fraction, 0.5, "--reduce_lr_on_plateau multiplies the learning rate by this"),
        Flag("batch_factor", Limited(kinds.whole(2), 1000), 2,
             "--increase_batch_on_plateau multiplies the tokens in a step by this"),
        Flag("early_stop", kinds.switch_or_count, False,
             "end at a plateau, once batch and rate have no change left; =N: after N evaluations with no new best"),
    ],
    "Device": [
        Flag("device", string, None, "cpu, mps, cuda or cuda:N (default: cuda:LOCAL_RANK, else cpu)"),
        Flag("threads", Limited(count, 1024), None, "CPU threads for each worker (default: torch's choice)"),
        Flag("fp16", switch, False, "mixed precision in float16, with a loss scale"),
        Flag("bf16", kinds.switch_or_auto, None,
             "mixed precision in bfloat16; =auto: only on CUDA, and float16 on a GPU without bfloat16 "
             "(default in training: auto, unless --fp16, --tf32 or --portable)"),
        Flag("tf32", switch, False, "let CUDA use TensorFloat-32 for float32 matmuls"),
        Flag("onednn", switch, True, "on AMD's CPUs with AVX-512, multiply by oneDNN, which is twice as fast as MKL"),
        Flag("static_loss_scale", kinds.divisor, None, "a fixed loss scale for --fp16"),
        Flag("dynamic_loss_scale", switch, False, "let --static_loss_scale adapt too, as the default scale does"),
        Flag("fp16_chunk", kinds.size_or_zero, 2**14,
             "with --fp16, the most tokens in a chunk of the loss, since a larger sum can overflow; 0: no limit"),
        Flag("deterministic", switch, True, "use only deterministic kernels; off: trade equal bits on CUDA for speed"),
        Flag("nvls", switch, False, "let NCCL sum in any order on NVLink, as --no_deterministic does", Rule.LAYOUT),
        Flag("compile", switch, False, "torch.compile the layers"),
        Flag("gradient_checkpointing", switch, False, "recompute each layer in the backward pass, to save memory"),
        Flag("autograd", switch, False, "compute plain_loss() by autograd, not in chunks (default: if you edit it)"),
        Flag("fused_attention", switch, True, "use CUDA's fastest kernels, unless you edit relative_attention()"),
        Flag("exact_reduce", switch, False, "sum gradients as integers: the same bits on any number of workers"),
        Flag("local", switch, False, "run as a single process, ignoring torchrun's environment variables", Rule.LAUNCH),
    ],
    "Other machines": [
        Flag("allow_other_bits", switch, False, "let resumes go on with other bits than the last launch computed"),
        Flag("portable", switch, False,
             "slower float32 arithmetic, with the same bits on other machines; implies --exact_reduce", Rule.LAYOUT),
        Flag("portable_version", count, None,
             f"version of --portable's arithmetic (default {PORTABLE_VERSION}; old runs keep theirs)", Rule.LAYOUT),
    ],
    "Length": [
        Flag("max_steps", count, None, "end after this many steps (default length: 1500, or one epoch of chats)"),
        Flag("max_tokens", count, None, "end after this many tokens, rounded up to whole steps"),
        Flag("tokens_per_parameter", Limited(positive, 1e9), None,
             "end after this many tokens for each parameter outside the embeddings"),
        Flag("epochs", Limited(positive, 1e100), None, "end after this many passes over the training data"),
        Flag("max_epoch_batches", count, None, "end each epoch after this many batches", Rule.LAYOUT),
        Flag("stop_at_step", natural, None, "save and pause after this step, with the schedule unchanged", Rule.LAUNCH),
        Flag("stop_after_minutes", amount, None, "save and pause after this long", Rule.LAUNCH),
    ],
    "Run": [
        Flag("config", path, None, "a YAML file of options, or a preset such as laptop; flags win", Rule.LAUNCH),
        Flag("logdir", path, None, "the folder for checkpoints and metrics (default: a new one in out/)", Rule.LAUNCH),
        Flag("seed", natural, 1111, "seed for initialisation, data order, dropout and sampling", Rule.LAYOUT),
        Flag("resume", switch, False, "continue the run in --logdir, or else start the one described", Rule.LAUNCH),
        Flag("init_from", path, None, "take weights, shape and tokenizer from a run, checkpoint, file or peft adapter"),
        Flag("load_state_fn", path, None, "continue from this state file, with the options given now", Rule.LAUNCH),
        Flag("branch_from", path, None, "start a new run from this run's state and options at --at_step", Rule.LAUNCH),
        Flag("at_step", natural, None, "any step, saved or not, for --branch_from, --replay or --inspect", Rule.LAUNCH),
        Flag("save_state_fn", path, None, "also write the final state to this file", Rule.LAUNCH),
        Flag("earlier_options", _earlier_options, None,
             "values that held before a resume changed them, as config.yaml records: '[{until_step: 20, lr: 0.01}]'"),
        Flag("save_interval", natural, 0, "steps between checkpoints; 0 for none"),
        Flag("saves_per_epoch", count, None, "checkpoints in each epoch, in place of --save_interval"),
        Flag("save_minutes", amount, 10.0, "minutes between checkpoints; 0 for none"),
        Flag("keep", natural, 3, "keep this many newest checkpoints (at least two), besides the best; 0 keeps all"),
        Flag("log_interval", natural, 100, "steps between printed lines; metrics.jsonl has every step"),
        Flag("verbose_log_steps", natural, 0, "also print each of the first N steps"),
        Flag("eval_interval", natural, 500, "steps between evaluations; 0 for the final one only"),
        Flag("evals_per_epoch", count, None, "evaluations in each epoch, in place of --eval_interval"),
        Flag("eval_tgt_len", size, None, "--tgt_len in evaluation (default: as in training)"),
        Flag("eval_mem_len", kinds.size_or_zero, None, "--mem_len in evaluation (default: as in training)"),
        Flag("eval_rows", kinds.size_or_zero, None,
             "rows that an evaluation cuts its text into; 0 for --batch_size (default: 16, or fewer for a short text)"),
        Flag("eval_batch_size", kinds.size_or_auto, None,
             "rows in one forward pass of an evaluation, or auto (default: --micro_batch_size)"),
        Flag("max_eval_steps", natural, 0, "end each evaluation after this many segments of each row; 0 for all"),
        Flag("check_model", switch, True, "before step 1, check the model's output shapes and that it is causal"),
        Flag("profile", switch, False, "write a torch profiler trace of a few steps to the run's folder", Rule.LAUNCH),
    ],
    "Weights & Biases": [
        Flag("wandb_project", string, None, "also log metrics and options to this Weights & Biases project"),
        Flag("wandb_entity", string, None, "the project's user or team (default: wandb's own setting)"),
        Flag("wandb_name", string, None, "the run's name in wandb (default: the name of --logdir)"),
        Flag("wandb_mode", choice("online", "offline"), None, "online or offline (default: wandb's own setting)"),
    ],
    "Fine-tuning": [
        Flag("base_model", path, None, "fine-tune this pretrained causal LM: a hub name or a folder", Rule.MODEL),
        Flag("model_revision", string, None, "the base's branch, tag or commit on the hub (default: main)", Rule.MODEL),
        Flag("model_config", _structured("arguments"), None,
             "fields to change in the base model's config: '{output_router_logits: true}'", Rule.MODEL),
        Flag("trust_remote_code", switch, False, "run the base model's own code; give it at each launch", Rule.LAUNCH),
        Flag("adapter", choice("lora", "qlora"), None,
             "train only an adapter: lora, or qlora with --load_in_4bit (default: train every weight)", Rule.SHAPE),
        Flag("lora_r", size, None, "the adapter's rank (default 8)", Rule.SHAPE),
        Flag("lora_alpha", Limited(positive, 1e30), None, "scale the adapter by alpha / r (default 16)", Rule.SHAPE),
        Flag("lora_dropout", fraction, None, "dropout on the adapter's input (default 0)"),
        Flag("lora_target_modules", _structured("layer_names"), None,
             "layers to adapt, by names or a regular expression (default: all linear ones but the output)", Rule.SHAPE),
        Flag("lora_modules_to_save", kinds.name_set, None,
             "layers to train in full, or [] (default: the output, if the base lacks a trained end token)", Rule.SHAPE),
        Flag("legacy_layers", switch, False,
             "also train vision towers and the fused experts that peft picks, as older runs did", Rule.SHAPE),
        Flag("load_in_8bit", switch, False, "quantise the base model's linear layers to int8", Rule.MODEL),
        Flag("load_in_4bit", switch, False, "quantise the base model's linear layers to 4 bits (NF4)", Rule.MODEL),
        Flag("relora_steps", count, None, "ReLoRA: every this many steps, merge the adapter and start a new one"),
        Flag("relora_warmup_steps", natural, None, "steps of learning-rate warm-up after each restart (default 10)"),
        Flag("relora_anneal_steps", natural, None, "steps of learning-rate decay before each restart (default 1)"),
        Flag("relora_prune_ratio", kinds.share, None,
             "the fraction of the optimizer's moments that a restart zeroes, smallest first (default 0.9)"),
        Flag("relora_cpu_offload", switch, False, "use CPU memory for the float32 weights that ReLoRA merges into"),
    ],
    "Chats": [
        Flag("datasets", _structured("datasets"), None,
             "chat data as axolotl lists it: '[{path: FILE, split: train}]'; or give --data=FILE --dataset=chat"),
        Flag("val_set_size", amount, None, "chats to hold out for validation: a fraction, or a number (default 0.05)"),
        Flag("chat_template", choice(*CHAT_TEMPLATES), None,
             "tokenizer_default, chatml or alpaca (default: the tokenizer's, or alpaca for data of that type)",
             Rule.MODEL | Rule.LAYOUT),
        Flag("chat_template_jinja", _structured("jinja"), None,
             "your own chat template in Jinja, or a file that holds it", Rule.MODEL | Rule.LAYOUT),
        Flag("template_family", string, None,
             "use the tokenizer's template only on a base of this family; set by --chat_template=gemma3", Rule.LAUNCH),
        Flag("eot_tokens", _structured("token_list"), None,
             "tokens that end a turn (default: found in the template)", Rule.MODEL | Rule.LAYOUT),
        Flag("train_on_inputs", switch, False, "train on every token of a chat, not only on answers", Rule.LAYOUT),
        Flag("special_tokens", _structured("special_tokens"), None,
             "set the tokenizer's special tokens: '{pad_token: <pad>}'", Rule.LAYOUT),
        Flag("add_tokens", _structured("token_list"), None, "ordinary tokens to add to the vocabulary", Rule.LAYOUT),
        Flag("sample_packing", switch, None, "pack several chats into each row (default: on)", Rule.LAYOUT),
        Flag("allow_drops", switch, None,
             "go on though many chats are too long, or the template has no place for some of their text", Rule.LAYOUT),
        Flag("pad_to_sequence_len", switch, False, "pad every row to --tgt_len, not only to the longest in its batch"),
    ],
    "Sampling and scoring": [
        Flag("max_new_tokens", natural, None, "tokens to generate (default 500; in the samples of training, 100)"),
        Flag("temperature", amount, 0.8, "sampling temperature; 0 always takes the likeliest token"),
        Flag("top_k", natural, 0, "sample only from this many likeliest tokens; 0 for all"),
        Flag("top_p", kinds.probability, 1.0, "sample only from the likeliest tokens that add up to this probability"),
        Flag("token_losses", path, None, "with --eval: write each token's loss to this .npy or .jsonl", Rule.LAUNCH),
        Flag("tasks", kinds.list_of(string), None, "with --eval: tasks of lm-evaluation-harness to run", Rule.LAUNCH),
        Flag("tasks_dir", path, None, "a folder with your own task files for --tasks", Rule.LAUNCH),
    ],
    "Tables and plots": [
        Flag("table", path, None, "with --compare or --sweep: also write the table to this .csv or .md", Rule.LAUNCH),
        Flag("plot_x", string, None, "a plot's x axis: step (the default), tokens, flops or an option", Rule.LAUNCH),
        Flag("plot_y", string, None,
             "a logged number, such as valid_accuracy (default with --plot_x: valid_bits_per_byte)", Rule.LAUNCH),
        Flag("plot_file", path, None, "a .png, .pdf or .svg (default: plot.png, in --logdir if given)", Rule.LAUNCH),
    ],
    "Instead of training": [
        Flag("sweep", _structured("grid"), None,
             "train every combination, in folders under --logdir: '{lr: [0.01, 0.02], seed: [1, 2]}'", Rule.LAUNCH),
        Flag("prepare", switch, False, "tokenize the data into the cache, and print its statistics", Rule.LAUNCH),
        Flag("eval", switch, False, "print the loss on --data of the model in --init_from or --logdir", Rule.LAUNCH),
        Flag("generate", kinds.long_string, None, "continue this prompt with the model in --init_from", Rule.LAUNCH),
        Flag("export", path, None, "write the model in --init_from to this folder, as safetensors", Rule.LAUNCH),
        Flag("merge_lora", switch, False,
             "merge the adapter of --logdir or --init_from into its base, and write merged/ in the run", Rule.LAUNCH),
        Flag("verify_resume", switch, False, "check that this code and these options resume bit for bit", Rule.LAUNCH),
        Flag("replay", path, None, "recompute this run, and report any step that differs from its record", Rule.LAUNCH),
        Flag("inspect", path, None, "show the text, gradients and update of this run's step --at_step", Rule.LAUNCH),
        Flag("compare", kinds.list_of(path), None, "compare runs or sweeps, and show where two part", Rule.LAUNCH),
        Flag("plot", kinds.list_of(path), None, "draw the curves of these runs or sweeps", Rule.LAUNCH),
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
OF_REPORTS = names("Tables and plots")
REVISITS = "branch_from", "replay", "inspect"  # each names a run, and recomputes some of its steps
TUNABLE = "batch_size", "micro_batch_size", "eval_batch_size", "lr"  # these may be `auto`

# No result depends on these.
NO_RESULT = {"save_interval", "saves_per_epoch", "save_minutes", "keep", "cache_dir", *names("Weights & Biases")}
NO_RESULT |= {"log_interval", "verbose_log_steps", "check_model", "allow_other_bits"}

# When a resume changes an option, --earlier_options records the old value. STRETCHED are the options that it
# records: all that a resume may change, except those that only say where files are, or when to save and print.
_NOT_STRETCHED = {*NO_RESULT, *names("Data")} - {"mix"}
_NOT_STRETCHED |= {"datasets", "base_model", "model_revision", "init_from", "device", "earlier_options"}
_NOT_STRETCHED |= {"gradient_accumulation_steps"}  # micro_batch_size is recorded in its place
STRETCHED = tuple(name for name in FLAGS if name not in (*ONE_LAUNCH, *SHAPE, *LAYOUT, *_NOT_STRETCHED))

BUDGETS = "max_steps", "max_tokens", "tokens_per_parameter", "epochs"
# A model from a file gets these if it has parameters of their names, without defaults.
SIZES = "n_layer", "n_head", "d_head", "d_model", "d_inner", "dropout", "dropatt"
DATA = "data", "datasets", "mix"
WARMUPS = "warmup_steps", "warmup_tokens", "warmup_ratio"
PER_EPOCH = {"saves_per_epoch": "save_interval", "evals_per_epoch": "eval_interval"}
# Giving one option of a set drops the others that an earlier source gave: --epochs replaces a config's max_steps.
ALTERNATIVES = (
    BUDGETS,
    WARMUPS,
    DATA,
    *PER_EPOCH.items(),
    ("min_lr_ratio", "eta_min"),
    ("fp16", "bf16"),
    ("tokenizer", "bpe"),
    ("chat_template", "chat_template_jinja", "template_family"),
)
# Unsetting one of these drops the options with its prefix too: --adapter=none drops a config's lora_r.
FEATURES = {"adapter": "lora_", "relora_steps": "relora_", "wandb_project": "wandb_"}
