"""An export's tokenizer.json gives the ids that the run trained on."""

import io

import pytest
import sentencepiece
from helpers import ROOT, options
from hypothesis import example, given
from hypothesis import strategies as st
from tiny_base import make_base

from utils.build import load_data
from utils.finetune import tokenizer_export
from utils.text.pieces import Pieces
from utils.text.supplied import load_tokenizer
from utils.text.tokenizers import Bytes
from utils.text.vocabularies import HubTokenizer

SOURCE = (ROOT / "tests/fixtures/format1/text.txt").read_text() + "".join(f"{' ' * n}x\n" * 9 for n in range(20))
PARTS = st.sampled_from([*SOURCE.split()[:60], " ", "  ", " " * 7, "\n", "\t", "é", "😀", "\x1c", "</s>", "<unk>"])


def foreign(kind, **settings):
    model = io.BytesIO()
    lines = iter(SOURCE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, model_type=kind, vocab_size=120, minloglevel=2, **settings
    )
    return Pieces(model.getvalue())


SUPPLIED = "tokenizer.json", "tokenizer.json with BOS", "tokenizer.json, parsing", "a unigram .model", "a bpe .model"


@pytest.fixture(scope="module", params=["byte", "word", "bpe", *SUPPLIED])
def pair(request, tmp_path_factory):
    from transformers import AutoTokenizer

    folder, kind = tmp_path_factory.mktemp("tokenizer"), request.param
    (folder / "text").write_text(SOURCE)
    if kind in ("word", "bpe"):
        ours = load_data(options(data=folder / "text", tokenizer=kind, vocab_size=600)).tokenizer
    elif "tokenizer.json" in kind:
        ours = load_tokenizer(str(make_base(folder / "base", special=["</s>", "<unk>"], bos="BOS" in kind)))
        ours = ours.parsing_special_tokens() if "parsing" in kind else ours
    else:
        ours = Bytes() if kind == "byte" else foreign(kind.split()[1], user_defined_symbols=["é😀", "<x>"])
    tokenizer_export.write(ours, folder / "out")
    return ours, AutoTokenizer.from_pretrained(folder / "out"), kind


@given(st.lists(PARTS, min_size=1, max_size=30).map("".join))
@example(SOURCE)
@example("aé😀 é😀</s>")
def test_both_give_the_same_ids(pair, text):
    ours, theirs, kind = pair
    if ".model" in kind:  # it was not made by us, and the two libraries treat its special tokens' names differently
        text = text.replace("</s>", "").replace("<unk>", "")
    ids = ours.encode_prompt(text)
    assert theirs(text)["input_ids"] == ids and theirs.eos_token_id == ours.end
    if kind in ("byte", "bpe"):
        assert theirs.decode(ids) == text


def test_an_exported_tokenizer_json_reads_back_with_its_opening_and_end(tmp_path):
    ours = load_tokenizer(str(make_base(tmp_path / "base", bos=True)), eos_token="<|im_end|>")
    tokenizer_export.write(ours, tmp_path / "out")
    again = HubTokenizer((tmp_path / "out/tokenizer.json").read_bytes())
    assert (again.opening, again.end) == ((1,), 2)


def test_a_conversion_that_gives_other_ids_is_left_out(tmp_path):
    (tmp_path / "kept").touch()
    tokenizer_export.write(foreign("bpe", treat_whitespace_as_suffix=True), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
