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
from utils.text.tokenizers import Bytes
from utils.text.vocabularies import load_tokenizer

SOURCE = (ROOT / "tests/fixtures/format1/text.txt").read_text() + "".join(f"{' ' * n}x\n" * 9 for n in range(20))
PARTS = st.sampled_from([*SOURCE.split()[:60], " ", "  ", " " * 7, "\n", "\t", "é", "😀", "\x1c", "</s>", "<unk>"])


def foreign(kind):
    model = io.BytesIO()
    lines = iter(SOURCE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, model_type=kind, vocab_size=120, minloglevel=2
    )
    return Pieces(model.getvalue())


@pytest.fixture(scope="module", params=["byte", "word", "bpe", "tokenizer.json", "a unigram .model", "a bpe .model"])
def pair(request, tmp_path_factory):
    from transformers import AutoTokenizer

    folder, kind = tmp_path_factory.mktemp("tokenizer"), request.param
    (folder / "text").write_text(SOURCE)
    if kind in ("word", "bpe"):
        ours = load_data(options(data=folder / "text", tokenizer=kind, vocab_size=600)).tokenizer
    elif kind == "tokenizer.json":
        ours = load_tokenizer(str(make_base(folder / "base")))
    else:
        ours = Bytes() if kind == "byte" else foreign(kind.split()[1])
    tokenizer_export.write(ours, folder / "out")
    return ours, AutoTokenizer.from_pretrained(folder / "out"), kind


@given(st.lists(PARTS, min_size=1, max_size=30).map("".join))
@example(SOURCE)
def test_both_give_the_same_ids(pair, text):
    ours, theirs, kind = pair
    if ".model" in kind:  # it was not made by us, and the two libraries treat its special tokens' names differently
        text = text.replace("</s>", "").replace("<unk>", "")
    ids = ours.encode_prompt(text)
    assert theirs(text)["input_ids"] == ids
    if kind in ("byte", "bpe"):
        assert theirs.decode(ids) == text
