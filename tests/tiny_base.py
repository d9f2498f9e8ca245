"""A tiny random pretrained model with a tokenizer, and chats to tune it on."""

import json

import torch

PAIRS = [(f"What is {a} plus {b}?", f"It is {a + b}." + " Yes." * (a % 3)) for a in range(6) for b in range(4)]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# As Llama 2's: it trims, puts a space before the end of a turn, and that end is the EOS token.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' + eos_token }}"
    "{% else %}{{ '[INST] ' + m.content | trim + ' [/INST]' }}{% endif %}{% endfor %}"
)
_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 16}
# Vision-language bases, which transformers loads as causal models whole, in part, or not at all.
COMPOSITES = {
    "gemma3": {"text_config": {"head_dim": 16}, "vision_config": _EYES | {"image_size": 28, "patch_size": 14}},
    "qwen3_5": {"text_config": _HYBRID, "vision_config": _EYES | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}},
    "mistral3": {"text_config": {"model_type": "mistral"}, "vision_config": _EYES | {"head_dim": 8}},
}


def sharegpt(*turns):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(turns)]}


def openai(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


CHATS = [sharegpt(*pair, *(PAIRS[i - 1] if i % 5 == 0 else ())) for i, pair in enumerate(PAIRS)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_base(folder, kind="llama", special=SPECIAL, template=None, seed=0, width=64, layers=2, bos=False, **fields):
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    texts = [text for pair in PAIRS for text in pair] + ["user assistant"] * 9
    backend.train_from_iterator(texts, vocab_size=290, special_tokens=special, show_progress=False)
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), special[0])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if bos:
        ends["bos_token"] = special[1]
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{special[1]} $A", None, [(special[1], 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **ends)
    tokenizer.save_pretrained(folder)

    torch.manual_seed(seed)
    shape = {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
    }
    shape |= {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
    shape |= {} if kind == "gpt2" else {"intermediate_size": 2 * width, "num_key_value_heads": 4}
    if "vision_config" in fields:
        fields["text_config"] = shape | fields["text_config"]
        config, auto = transformers.AutoConfig.for_model(kind, **fields), transformers.AutoModelForImageTextToText
    else:
        config, auto = transformers.AutoConfig.for_model(kind, **shape | fields), transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    return folder
