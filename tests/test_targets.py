"""Which tokens of a record are targets, and what is said of the rest."""

import itertools
import json
from types import SimpleNamespace

import pytest
from helpers import ROOT, options
from templates import TEMPLATES, TOKENS, untagged
from tiny_base import BRACKETS, make_base, openai, write_jsonl

from utils.build import load_data
from utils.config.structures import token_list
from utils.errors import Refusal

TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def chat(*messages, **fields):
    """Each message is (role, content), and optionally more fields."""
    return {"messages": [{"role": m[0], "content": m[1], **(m[2] if m[2:] else {})} for m in messages], **fields}


def with_call(call=CALL, content="", tools=(TOOL,)):
    turns = ("assistant", content, {"tool_calls": [call]}), ("tool", "14:05", {"tool_call_id": "c1"})
    return chat(("user", "When?"), *turns, ("assistant", "At two."), tools=tools)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("targets"), special=TOKENS, template=untagged(TEMPLATES["chatml"]))


@pytest.fixture
def read(base, tmp_path, said):
    """Each sample as text, with its targets in [[ ]]."""

    def read(*records, template=None, entry=None, **changes):
        path = str(write_jsonl(tmp_path / "chats.jsonl", records))
        given = {"base_model": base, "datasets": [{"path": path} | (entry or {})], "val_set_size": 0}
        jinja = template and untagged(TEMPLATES.get(template, template))
        read.data = load_data(options(**given | {"chat_template_jinja": jinja} | changes))
        return [shown(sample, read.data.tokenizer) for sample in read.data.splits["train"]]

    return read


def shown(sample, tokenizer):
    runs = itertools.groupby(zip(sample.ids.tolist(), sample.trained, strict=True), key=lambda pair: pair[1])
    texts = [(tokenizer.decode([token for token, _ in run]), trained) for trained, run in runs]
    return "".join(f"[[{text}]]" if trained else text for text, trained in texts)


def headed(question, answer):
    return f"<|user|>{question}<|bot|>[[{answer}<|im_end|>]]<|endoftext|>"


def test_the_space_before_an_answer_is_a_target(read):
    assert read(openai("a", "42"), template=BRACKETS) == ["<|endoftext|>[INST] a [/INST][[ 42 <|endoftext|>]]"]


def test_reasoning_that_the_history_drops_is_trained_in_a_sample_of_its_own(read, said):
    record = chat(("user", "a"), ("assistant", "b", {"reasoning": "r"}), ("user", "c"), ("assistant", "d", {"t": "s"}))
    for _ in range(2):  # the second time from the cache
        said.clear()
        last, first = read(record, template="thinking", entry={"field_thinking": "t"})
        assert "1 chat(s) are split" in said.text
    assert first.endswith("assistant\n[[<think>r</think>b<|im_end|>]]")
    assert "assistant\nb<|im_end|>" in last and last.endswith("assistant\n[[<think>s</think>d<|im_end|>]]\n")


def test_inputs_are_trained_once_and_answers_only_in_their_own_form(read):
    template = TEMPLATES["eos at the end"].replace("{% generation %}", "{{ 'R' if loop.last }}")
    assert read(openai(*"abcd"), template=template, train_on_inputs=True) == [
        "<|user|>a<|bot|>b<|im_end|><|user|>[[c<|bot|>Rd<|im_end|>]]<|endoftext|>",
        "<|user|>[[a<|bot|>Rb<|im_end|>]]",
    ]
    record = chat(("user", "a"), ("assistant", "b", {"weight": 0}), ("user", "c"), ("assistant", "d"))
    assert read(record, template=template, train_on_inputs=True)[0].count("[[") == 1
    with pytest.raises(Refusal, match="'weight' is 0.*only --train_on_inputs"):
        read(chat(("user", "a", {"weight": 0}), ("assistant", "b")), train_on_inputs=True)


def test_split_chats_beside_documents_resume_exactly(run, job, tmp_path):
    (tmp_path / "own.jinja").write_text(untagged(TEMPLATES["thinking"]))
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "It is 2. " * 40}])
    datasets = json.dumps([{"path": str(job["data"])}, {"path": str(texts), "type": "completion"}])
    job = job | dict.fromkeys(("data", "dataset", "chat_template"))
    tokens = {"train_on_inputs": True, "add_tokens": "Yes.", "parse_special_tokens": True, "eot_tokens": "<|im_end|>"}
    run.resumes_exactly([3], base=job, max_steps=5, datasets=datasets, chat_template_jinja="own.jinja", **tokens)
    assert "chat(s) are split" in run.processes[0].out


def test_the_samples_of_one_chat_are_held_out_together(read):
    chats = [openai(f"q{i}", "a", "b", "c") for i in range(8)]
    trained = read(*chats, template="thinking", val_set_size=3)
    held = [shown(sample, read.data.tokenizer) for sample in read.data.splits["valid"]]
    assert len(held) == 6 and not {text[:20] for text in held} & {text[:20] for text in trained}


@pytest.mark.parametrize(
    "record",
    [
        with_call(),
        with_call(content=None),
        with_call(CALL | {"function": {"name": "tide", "arguments": '{"port": "Brest"}'}}),
        with_call(CALL["function"], tools=json.dumps([TOOL["function"]])),
        with_call(tools=None) | {"chat_template_kwargs": {"tools": [TOOL["function"]]}},
    ],
)
def test_a_tool_call_and_its_own_end_are_targets(read, record):
    call = '[[tide({"port": "Brest"})<|call|>]]'
    expected = f"tide;<|user|>When?<|bot|>{call}<|user|>14:05<|bot|>[[At two.<|endoftext|>]]"
    assert read(record, template="tools") == [expected]
    assert TOKENS.index("<|call|>") in read.data.tokenizer.stops


def test_a_template_that_takes_a_calls_arguments_only_as_text(read):
    template = TEMPLATES["tools"].replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert read(with_call(), template=template) == read(with_call(), template="tools")


def test_a_tokenizers_second_template_is_used_for_chats_with_tools(read, tmp_path):
    templates = {"default": untagged(TEMPLATES["eos at the end"]), "tool_use": untagged(TEMPLATES["tools"])}
    base = make_base(tmp_path / "base", special=TOKENS, template=templates)
    plain, with_tools = read(openai(*"ab"), with_call(), base_model=base)
    assert plain == headed("a", "b")
    assert with_tools.startswith('tide;<|user|>When?<|bot|>[[tide({"port": "Brest"})<|call|>]]')


def test_parquet_adds_no_argument_to_a_call(read, tmp_path):
    import pyarrow.parquet

    other = CALL | {"function": {"name": "tide", "arguments": {"day": "Monday"}}}
    records = [with_call(), with_call(other)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert read(template="tools", entry={"path": str(tmp_path / "a.parquet")}) == read(*records, template="tools")


def test_a_turn_that_only_the_next_one_ends(read):
    template = "{% for m in messages %}{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}"
    template += "{% endfor %}{{ '<|bot|>' if add_generation_prompt }}"
    assert read(openai(*"abcd"), template=template) == ["<|user|>a<|bot|>[[b<|user|>]]c<|bot|>[[d<|user|>]]"]


def test_eot_tokens_name_the_end(read):
    assert read(openai(*"ab"), template="two ends", eot_tokens="<|result|>")[0].endswith("[[b<|result|>]]<|im_end|>")
    template = "{% for m in messages %}{{ m.content }}{{ '#\n' if m.role == 'assistant' else ':' }}{% endfor %}"
    with pytest.raises(Refusal, match="no token of its own.*--eot_tokens"):
        read(openai(*"ab"), template=template)
    assert read(openai(*"ab"), template=template, eot_tokens="#") == ["a:[[b#]]\n"]
    with pytest.raises(Refusal, match="'<eot>' is no token"):
        read(openai(*"ab"), eot_tokens="<eot>")
    assert "b<|im_end|>]]" in read(openai(*"ab"), eot_tokens="<|endoftext|>")[0]  # the template does not write it
    assert 0 in read.data.tokenizer.stops


def test_a_token_in_brackets_is_not_taken_for_a_list():
    with pytest.raises(ValueError, match="for a token with brackets"):
        token_list("[TOOL]")
    assert token_list('["[TOOL]"]') == token_list(["[TOOL]"]) == ["[TOOL]"]


def test_a_system_message_that_moves_is_where_it_is_at_inference(read, said):
    template = (
        "{% for m in messages[1:] if messages[0].role == 'system' %}{% if loop.last and m.role == 'user' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}{{ '<|im_end|>' if m.role != 'user' else ':' }}"
        "{% else %}{{ raise_exception('no system message') }}{% endfor %}"
    )
    samples = read(openai(*"abcd") | {"system": "S"}, template=template)
    assert samples == ["a:b<|im_end|>S c:[[d<|im_end|>]]", "S a:[[b<|im_end|>]]"]
    assert "2 answer(s) have a prompt that the template changes" in said.text


def test_dropped_text_is_refused_or_counted_and_another_opening_is_counted(read, said):
    template = untagged(TEMPLATES["two ends"]).replace("in messages", "in messages if m.role != 'system'")
    template = template.replace("{{ m.content }}<|result|>", "{{ m.content.split('</think>')[-1] }}")
    template += "{{ '<think>' if add_generation_prompt }}"
    records = [openai("a", "<think>r</think>b") | {"system": "a"}] * 2
    with pytest.raises(Refusal, match=r"2 chat\(s\) lose .*--allow_drops"):
        read(*records, template=template)
    samples = read(*records, template=template, allow_drops=True)
    assert samples[0] == "<|user|>a<|bot|>[[b<|im_end|>]]"
    for note in (
        "chat(s) lose text of a system message",
        "chat(s) lose reasoning in <think>",
        "answer(s) are trained as",
    ):
        assert f"2 {note}" in said.text


def test_an_answer_that_begins_as_the_prompt_ends_is_trained_whole(read):
    template = TEMPLATES["eos at the end"] + "{{ 'Answer: ' if add_generation_prompt }}"
    assert read(openai("a", "An apple"), template=template) == [headed("a", "An apple")]


@pytest.mark.parametrize("place", ["content", "reasoning"])
def test_a_huge_chat_is_dropped_without_tokenizing_all_of_it(read, monkeypatch, place):
    def encode(text):
        sizes.append(len(text))
        return encoder.encode(text)

    read(openai(*"ab"), template="thinking")
    tokenizer, sizes = read.data.tokenizer, []
    encoder = tokenizer.template.encoder
    monkeypatch.setattr(tokenizer.template, "encoder", SimpleNamespace(encode=encode))
    monkeypatch.setattr("utils.build.base_tokenizer", lambda *_: tokenizer)
    huge = chat(("user", "a"), ("assistant", "b", {place: "It is 2. " * 200_000}), ("user", "c"), ("assistant", "d"))
    assert len(read(openai(*"ab"), huge, template="thinking")) == 1
    assert 0 < sum(sizes) < 300_000


def test_a_greeting_that_opens_the_chat_is_trained(read):
    record = chat(("assistant", "Hello"), ("user", "a"), ("assistant", "b"))
    assert read(record, template="eos at the end") == ["<|bot|>[[Hello<|im_end|>]]" + headed("a", "b")]


def test_a_template_gets_a_fixed_date_and_a_records_variables(read):
    template = "{{ strftime_now('%d %b %Y, %-m') }}{{ mood }}" + TEMPLATES["eos at the end"]
    record = openai(*"ab") | {"chat_template_kwargs": {"mood": "!"}}
    assert read(record, template=template) == ["26 Jul 2024, 7!" + headed("a", "b")]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"mine": False}])
def test_an_answer_can_be_context_only(read, switch):
    record = chat(("user", "a"), ("assistant", "b", switch), ("user", "c"), ("assistant", "d", {"weight": 1.0}))
    settings = {"template": "eos at the end", "entry": {"message_field_training": "mine"}}
    assert read(record, **settings) == ["<|user|>a<|bot|>b<|im_end|>" + headed("c", "d")]
    everything = "<|user|>[[a<|bot|>]]b<|im_end|>[[<|user|>c<|bot|>d<|im_end|><|endoftext|>]]"
    assert read(record, train_on_inputs=True, **settings) == [everything]


@pytest.mark.parametrize(
    ("record", "entry"),
    [
        ({"instruction": "Add.", "input": "2, 2", "output": "4"}, {}),
        ({"instruction": "Add.\n\n2, 2", "input": "", "output": "4"}, {"type": "alpaca:chat"}),
        ({"prompt": "Add.\n\n2, 2", "completion": "4"}, {}),
        ({"prompt": openai("Add.\n\n2, 2")["messages"], "completion": chat(("assistant", "4"))["messages"]}, {}),
        (
            {"messages": [{"by": "human", "said": "Add.\n\n2, 2"}, {"by": "gpt", "said": "4"}]},
            {"message_property_mappings": {"role": "by", "content": "said"}},
        ),
        (chat(("user", "x", {"en": "Add.\n\n2, 2"}), ("assistant", "y", {"en": "4"})), {"message_field_content": "en"}),
        (chat(("Guest", "Add.\n\n2, 2", {"from": "human"}), ("Agent", "4", {"from": "gpt"})), {}),
        (openai("Add.\n\n2, 2", "4") | {"system": "s"}, {"drop_system_message": True}),
        (openai("Add.\n\n2, 2", "4") | {"label": True}, {"ignore_fields": ["label"]}),
    ],
)
def test_other_forms_of_a_record(read, record, entry):
    assert read(record, template="eos at the end", entry=entry) == [headed("Add.\n\n2, 2", "4")]


def test_type_alpaca_brings_its_prompt(read):
    records = [{"instruction": "Add.", "input": text, "output": "4"} for text in ("2, 2", "")]
    paired, alone = read(*records, entry={"type": "alpaca"}, tgt_len=256)
    request = ". Write a response that appropriately completes the request.\n\n### Instruction:\nAdd.\n\n"
    task, response = "Below is an instruction that describes a task", "### Response:\n[[4<|endoftext|>]]"
    assert alone == task + request + response
    assert (
        paired == f"{task}, paired with an input that provides further context{request}### Input:\n2, 2\n\n{response}"
    )


def test_type_completion_makes_every_token_a_target_once(read, tmp_path):
    base = make_base(tmp_path / "base", bos=True)  # without a template
    pieces = read(
        {"body": "x" * 8}, {"body": ""}, base_model=base, entry={"type": "completion", "field": "body"}, tgt_len=5
    )
    assert pieces == ["<|im_start|>[[xxxx]]", "x[[xxxx]]", "x[[<|endoftext|>]]"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (with_call(), "no place for its tool_calls and tools"),
        (with_call(content=None, tools=None), "no place for its tool_calls"),
        (chat(("user", "a"), ("assistant", "b", {"reasoning_content": "r"})), "no place for its reasoning"),
        (openai(*"ab") | {"label": False}, "'label' is preference data"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "'chosen' is preference data"),
        (openai(*"ab") | {"images": ["a.png"]}, "'images' is no text"),
        (openai(*"ab") | {"weight": 0.5}, "weighs a whole chat"),
        (openai(*"ab") | {"documents": [{"text": "c"}]}, "'documents' has no place"),
        (openai(*"ab") | {"chat_template_kwargs": {"enable_thinking": False}}, "does not have"),
        (openai(*"ab") | {"tools": "not JSON"}, "'tools' is text, but no JSON"),
        (with_call({"function": {}}), "a function without a name"),
        (chat(("user", "a"), ("assistant", "b", {"weight": 0.5})), "message 2: its field 'weight' is 0.5"),
        (chat(("user", "a", {"weight": 1}), ("assistant", "b")), "only --train_on_inputs"),
        (chat(("user", [{"type": "image"}]), ("assistant", "b")), "a part of its content is no text"),
        (openai("a", [{"type": "thinking", "text": "r"}]), "a part of its content is no text"),
        (openai("a", [{"type": "text", "text": "b", "weight": 0}]), "'weight' chooses targets inside a message"),
        (chat(("user", "a"), ("assistant", "b", {"weight": "0"})), "'weight' is '0'"),
        ({"instruction": "a", "response": "b"}, "has no output"),
        ({"input": "a", "output": "b"}, "has no instruction"),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, "'history' holds earlier turns"),
    ],
)
def test_a_field_that_cannot_take_effect_is_refused_with_its_line(read, record, message):
    with pytest.raises(Refusal, match=f"line 2.*{message}"):
        read(openai(*"ab"), record)


def test_fields_that_mean_nothing_here_are_counted(read, said):
    read(chat(("user", "a", {"lang": "en"}), ("assistant", "b"), id=7), openai(*"ab") | {"id": 8})
    assert "fields that are not used, and how often: a message's lang (1), id (2)" in said.text


def test_special_names_in_chats_are_counted_or_become_tokens(read, said):
    own = {"special_tokens": '{additional_special_tokens: ["<|mood|>"]}'}
    read(openai("<|mood|>", "<|mood|>b"), **own)
    mood = read.data.tokenizer.size - 1
    assert "2 name(s) of special tokens stay text" in said.text and mood not in read.data.splits["train"][0].ids
    said.clear()
    read(openai("<|mood|>", "<|mood|>b"), parse_special_tokens=True, **own)
    assert "stay text" not in said.text and (read.data.splits["train"][0].ids == mood).sum() == 2


@pytest.mark.parametrize("flag", ["base_model", "tokenizer"])
def test_special_names_in_text_are_counted_or_become_tokens(base, tmp_path, said, flag):
    (tmp_path / "a.txt").write_text("A fox.\n<|endoftext|>\n" * 30)
    for parse, n_tokens in ((False, 0), (True, 30)):
        said.clear()
        corpus = load_data(options(data=tmp_path / "a.txt", parse_special_tokens=parse, **{flag: base}))
        assert sum((split.tokens[:] == 0).sum() for split in corpus.splits.values()) == n_tokens
        assert ("30 name(s) of special tokens stay text" in said.text) == (not parse)
    inherited = load_data(options(data=tmp_path / "a.txt", **{flag: base})).tokenizer
    again = load_data(options(data=tmp_path / "a.txt", parse_special_tokens=True, **{flag: base}), inherited)
    assert again.splits["train"].tokens[:].tolist() == corpus.splits["train"].tokens[:].tolist()


def test_each_document_begins_as_a_prompt_does_but_not_for_the_first_reader(tmp_path):
    settings = {"base_model": make_base(tmp_path / "base", bos=True), "valid_data": ROOT / "data/valid.txt"}
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "x"}, {"text": "y"}])
    new, old = (load_data(options(data=data, reader_version=version, **settings)) for version in (2, 1))
    assert new.preview() == "<|im_start|>x<|endoftext|><|im_start|>y" and old.preview() == "x<|endoftext|>y"
    assert new.splits["valid"].tokens[:][0] == new.tokenizer.encode_prompt("x")[0] == 1


def test_the_first_reader_keeps_its_targets(read):
    record = chat(("user", "a"), ("assistant", "42", {"weight": 0}))
    assert read(record, template=BRACKETS, reader_version=1) == ["<|endoftext|>[INST] a [/INST] [[42 <|endoftext|>]]"]
    chosen = read({"chosen": record["messages"]}, reader_version=1, entry={"field_messages": "chosen"})
    assert chosen == read(record, reader_version=1)  # a field that later readers refuse
    with pytest.raises(Refusal, match="--reader_version=1 cannot follow --train_on_inputs, ignore_fields"):
        read(record, reader_version=1, train_on_inputs=True, entry={"ignore_fields": "a"})
