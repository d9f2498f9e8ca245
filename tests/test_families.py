"""Models of many families, each with another template, against transformers' own tokens, targets and losses."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import options, records, summary
from templates import TEMPLATES, TOKENS, untagged
from tiny_base import COMPOSITES, PAIRS, make_base, openai, write_jsonl

import train
from utils.build import build_model, load_data
from utils.errors import Refusal
from utils.finetune.pretrained import Head
from utils.text.batches import IGNORE

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0**i for i in range(8)]}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
FAMILIES = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 6},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 3.0, "sliding_window": 6},
    "cohere": {"pad_token_id": 0},  # scales its logits
    "granite": {"logits_scaling": 4.0},
    "phi3": {"pad_token_id": 0, "original_max_position_embeddings": 48, "rope_parameters": LONG_ROPE},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # a convolution reaches across packed samples
    "bloom": {},  # ALiBi takes no positions
    **COMPOSITES,
}
# From 1 to 4 exchanges, so that some chats are shorter than LongRoPE's threshold and some are longer.
CHATS = [openai(*itertools.chain(*PAIRS[i : i + 1 + i % 4])) for i in range(6)]


def make(job, tmp_path, kind, template="chatml", chats=CHATS, **changes):
    fields = FAMILIES[kind] | changes.pop("fields", {})
    base = make_base(tmp_path / kind, kind, TOKENS, untagged(TEMPLATES[template]), **fields)
    data = write_jsonl(tmp_path / "chats.jsonl", chats)
    return job | {"base_model": base, "data": data, "chat_template": None, "tgt_len": 128, "val_set_size": 0} | changes


def build(job):
    o = options(**job | {"adapter": None, "lora_r": None, "lora_dropout": None})
    corpus = load_data(o)
    o.vocab_size = corpus.tokenizer.size
    return build_model(o, torch.device("cpu"), corpus.tokenizer), corpus, o


def plain(folder):
    import transformers

    auto = transformers.AutoModelForImageTextToText if folder.name == "mistral3" else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder)


def their_loss(net, folder, template):
    """The mean over all answers, each after its own prompt, and the number of targets. None of it is our code."""
    from transformers import AutoTokenizer

    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0, 0
    for messages in (chat["messages"][:end] for chat in CHATS for end in range(2, len(chat["messages"]) + 1, 2)):
        encoded = tokenizer.apply_chat_template(
            messages, chat_template=TEMPLATES[template], return_assistant_tokens_mask=True, return_dict=True
        )
        marked = "".join(map(str, encoded["assistant_masks"])).rstrip("0")
        start, stop = marked.rindex("0") + 1, len(marked)
        ids = torch.tensor(encoded["input_ids"][:stop])
        total = total + F.cross_entropy(net(ids[None, :-1]).logits[0, start - 1 :], ids[start:], reduction="sum")
        count += stop - start
    return total / count, count


# Phi-3's turn is with a template that makes each answer a sample, as the independent result does.
PAIRED = dict(zip(FAMILIES, itertools.cycle(TEMPLATES), strict=False)) | {"phi3": "thinking"}


@pytest.mark.parametrize(("kind", "template"), PAIRED.items())
def test_loss_and_gradient_equal_transformers_own(job, tmp_path, kind, template):
    job = make(job, tmp_path, kind, template, pad_to_sequence_len=True)
    model, chats, o = build(job)
    theirs = plain(job["base_model"])
    expected, n_targets = their_loss(theirs, job["base_model"], template)
    expected.backward()

    batches = [chats.train_batch(o, i) for i in range(chats.batches_per_epoch(o))]
    assert sum(batch.n_targets for batch in batches) == n_targets
    assert all(batch.inputs.size(1) == 128 for batch in batches)
    loss = sum(model.losses(batch, None).loss for batch in batches) / n_targets
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=2e-5)
    gradients = (net.get_input_embeddings().weight.grad for net in (model.net, theirs))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)

    scored = 0
    with torch.no_grad():
        for batch in chats.eval_batches(o, "train"):
            h, *_ = model.eval().states_to_score(batch, None, 0)
            real = batch.targets != IGNORE
            scored += model.vocabulary.scores(h[real], batch.targets[real])[0].sum().item()
        assert scored / n_targets == pytest.approx(expected.item(), abs=2e-5)

        read, text = model.reader(0), list(range(10, 56))
        read(text[:])
        for token in range(60, 64):  # across LongRoPE's threshold
            text.append(token)
            following = theirs(torch.tensor([text])).logits[0, -1].log_softmax(-1)
            torch.testing.assert_close(read([token]), following, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "is_fast"), [("llama", True), ("gemma2", False), ("granite", False)])
def test_the_fast_loss_is_chosen_whatever_the_size_of_the_weights(job, tmp_path, kind, is_fast):
    model, _, _ = build(make(job, tmp_path, kind, fields={"initializer_range": 1e-4}))
    assert isinstance(model.vocabulary, Head) == is_fast


@pytest.mark.parametrize("packing", [False, True])
def test_the_routers_loss_is_transformers_own_and_leaves_out_padding(job, tmp_path, packing):
    job = make(
        job, tmp_path, "mixtral", chats=CHATS[:3], sample_packing=packing, pad_to_sequence_len=True, batch_size=4
    )
    model, chats, o = build(job)
    batch = chats.train_batch(o, 0)
    output = model.losses(batch, None)
    ours = output.loss / batch.n_targets + output.extra["router_loss"]

    samples = chats.splits["train"]
    ids, mask = torch.zeros(3, 128, dtype=torch.long), torch.zeros(3, 128, dtype=torch.long)
    labels = torch.full((3, 128), IGNORE)
    for row, sample in enumerate(samples):
        own = torch.tensor(sample.ids).long()
        ids[row, : len(own)], mask[row, : sample.places] = own, 1
        labels[row, : len(own)] = own.masked_fill(~torch.tensor(sample.trained), IGNORE)
    theirs = plain(job["base_model"])
    expected = theirs(ids, attention_mask=mask, labels=labels)
    assert output.extra["router_loss"].item() == pytest.approx(0.1 * expected.aux_loss.item(), rel=1e-5)
    assert ours.item() == pytest.approx(expected.loss.item(), abs=2e-5)
    gate = "model.layers.0.mlp.gate.weight"
    (gradient,) = torch.autograd.grad(ours, model.net.get_parameter(gate))
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.loss, theirs.get_parameter(gate))[0])

    empty = model.losses(batch.rows([3]), None)
    assert empty.loss == 0 and empty.extra["router_loss"].isfinite()


def test_a_logit_cap_holds_to_the_end_of_a_run(run, job, tmp_path):
    fields = {"initializer_range": 0.02, "final_logit_softcapping": 30.0}  # at first, it changes next to nothing
    full = {"adapter": None, "lora_r": None, "lora_dropout": None, "max_steps": 30, "eval_interval": 0}
    job = make(job, tmp_path, "gemma2", "thinking", fields=fields, **full)
    run("a", base=job, valid_data=write_jsonl(tmp_path / "copy.jsonl", CHATS[::-1]), val_set_size=None)
    state = train.load_state(tmp_path / "a/checkpoint-30/state.pt")
    state.model.export(tmp_path / "out", state.about.tokenizer)
    expected, _ = their_loss(plain(tmp_path / "out"), tmp_path / "out", "thinking")
    assert summary(tmp_path / "a")["valid_loss"] == pytest.approx(expected.item(), abs=2e-5)


def test_experts_under_qlora_resume_exactly_and_what_is_left_alone_is_printed(run, job, tmp_path):
    settings = {"adapter": "qlora", "load_in_4bit": True, "model_config": "{output_router_logits: true}"}
    job = make(job, tmp_path, "qwen2_moe", fields={"output_router_logits": False}, micro_batch_size=1, **settings)
    run.resumes_exactly([2], base=job, max_steps=4)
    assert all(record["router_loss"] > 0 for record in records(tmp_path / "broken"))
    (line,) = (line for line in run.processes[0].out.splitlines() if "not quantised and not adapted" in line)
    assert "mlp.experts.gate_up_proj" in line and "shared_expert" not in line


def test_a_field_that_the_config_lacks_is_refused(job):
    with pytest.raises(Refusal, match="has no outptu"):
        build(job | {"model_config": {"outptu": 1}})


def test_a_model_that_reads_samples_one_at_a_time_resumes_exactly(run, job, tmp_path):
    run.resumes_exactly([2], base=make(job, tmp_path, "lfm2", val_set_size=2, max_steps=4))
