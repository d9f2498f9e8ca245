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


def sharegpt(*turns):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(turns)]}


def openai(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


CHATS = [sharegpt(*pair, *(PAIRS[i - 1] if i % 5 == 0 else ())) for i, pair in enumerate(PAIRS)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_base(folder, kind="llama", special=SPECIAL, template=None, seed=0, width=64, layers=2):
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    texts = [text for pair in PAIRS for text in pair] + ["user assistant"] * 9
    backend.train_from_iterator(texts, vocab_size=290, special_tokens=special, show_progress=False)
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), special[0])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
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
    config = transformers.AutoConfig.for_model(kind, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
