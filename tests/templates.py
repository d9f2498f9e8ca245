"""Chat templates that are built in different ways. Each marks what a model must produce with transformers' own tag."""

import re

TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|bot|>", "<|call|>", "<|result|>"]


def _template(before="", user="", assistant="", produced="", after="", prompt="", last=""):
    return (
        before
        + "{% for m in messages %}{% if m.role == 'assistant' %}"
        + assistant
        + ("{% generation %}" + produced + "{% endgeneration %}")
        + after
        + ("{% else %}" + user + "{% endif %}{% endfor %}")
        + ("{% if add_generation_prompt %}" + prompt + "{% else %}" + last + "{% endif %}")
    )


_CHATML = {
    "user": "<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}",
    "assistant": "<|im_start|>assistant{{ '\\n' }}",
    "after": "{{ '\\n' }}",
    "prompt": "<|im_start|>assistant{{ '\\n' }}",
}
_HEADED = {"user": "<|user|>{{ m.content }}", "assistant": "<|bot|>", "prompt": "<|bot|>"}
_REASONING = "<think>{{ m.reasoning_content or '' }}</think>"
_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"

TEMPLATES = {
    "chatml": _template(**_CHATML, produced="{{ m.content }}<|im_end|>"),
    # As Llama 2's: no prompt for the answer, and a space that the model must write.
    "brackets": _template(
        before="{{ bos_token }}",
        user="[INST] {{ m.content | trim }} [/INST]",
        produced=" {{ m.content }}{{ eos_token }}",
    ),
    # As Phi-3's: EOS follows the last turn's own end.
    "eos at the end": _template(**_HEADED, produced="{{ m.content }}<|im_end|>", last="{{ eos_token }}"),
    # As Command R's: two tokens end a turn.
    "two ends": _template(**_HEADED, produced="{{ m.content }}<|result|><|im_end|>"),
    # As Qwen3's: only the last answer keeps its reasoning.
    "thinking": _template(
        **_CHATML, produced="{% if loop.last %}" + _REASONING + "{% endif %}{{ m.content }}<|im_end|>"
    ),
    # As gpt-oss's: the last answer and a call each end with another token.
    "tools": _template(
        **_HEADED,
        before="{% for t in tools or [] %}{{ t.function.name }};{% endfor %}",
        produced=_CALLS
        + "{{ m.content }}{{ '<|call|>' if m.tool_calls else eos_token if loop.last else '<|im_end|>' }}",
    ),
}


def untagged(template):
    return re.sub("{% (end)?generation %}", "{{ '' }}", template)
