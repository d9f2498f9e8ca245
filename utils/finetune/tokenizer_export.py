"""Each of our tokenizers as a tokenizer.json that gives the same ids, for transformers' AutoTokenizer."""

import re
from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .. import hub
from ..errors import log
from ..text.pieces import Pieces
from ..text.tokenizers import Tokenizer
from ..text.vocabularies import HubTokenizer
from ..text.words import EOS, UNK, Words

_PROBE = "The sea,  the sea.\n\n    def f(x):\treturn 1.5 # naïve 😀\n"


def write(tokenizer: Tokenizer, folder: Path) -> None:
    """Call this after saving the model, since AutoTokenizer reads its config.json."""
    transformers = hub.import_transformers("--export")
    backend = _converted(tokenizer)
    roles = {"eos_token": tokenizer.end, "bos_token": next(reversed(tokenizer.opening), None)}
    special = {role: backend.id_to_token(token) for role, token in roles.items() if token is not None}
    # A special token's name in a text is read as in training: as text, unless --parse_special_tokens was given.
    added = backend.get_added_tokens_decoder()
    names_are_tokens = any(token in added and not added[token].special for token in roles.values())
    earlier_files = set(folder.glob("*"))

    def save_and_load(**settings: Any) -> Any:
        settings |= {"tokenizer_object": backend, "split_special_tokens": not names_are_tokens, **special}
        transformers.PreTrainedTokenizerFast(**settings).save_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    loaded = save_and_load()
    if type(loaded) is not transformers.PreTrainedTokenizerFast:
        # For qwen2 and a few more types, AutoTokenizer imposes the type's own way of splitting text,
        # unless there is an auto_map. It does not follow that map, and takes the class that was saved.
        loaded = save_and_load(auto_map={"AutoTokenizer": [None, "transformers.PreTrainedTokenizerFast"]})
    probe = "0 1" if tokenizer.kind == "ids" else _PROBE
    if loaded(probe)["input_ids"] != tokenizer.encode_prompt(probe):
        for file in set(folder.glob("*")) - earlier_files:
            file.unlink()
        log.warning("transformers cannot give this tokenizer's ids, so the export has no files for AutoTokenizer")


def _converted(tokenizer: Tokenizer) -> Any:
    if isinstance(tokenizer, HubTokenizer):
        backend = Backend.from_str(tokenizer.model.to_str())
        if not tokenizer.is_marked:  # training added no token around a text
            backend.post_processor = None
        return backend
    if isinstance(tokenizer, Pieces):
        return _from_pieces(tokenizer)
    if isinstance(tokenizer, Words):
        return _from_words(tokenizer)
    if tokenizer.kind == "ids":
        backend = Backend(models.WordLevel({str(i): i for i in range(tokenizer.size)}))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return backend
    backend = Backend(models.BPE({character: byte for byte, character in bytes_to_unicode().items()}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _from_words(tokenizer: Words) -> Any:
    backend = Backend(models.WordLevel({word: i for i, word in enumerate(tokenizer.words)}, unk_token=UNK))
    also_space = Regex("[\x1c-\x1f]")  # str.split() splits at these, and WhitespaceSplit does not
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace("\n", f" {EOS} "), normalizers.Replace(also_space, " ")]
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with_spaces = decoders.WordPiece(prefix=" ", cleanup=False)  # no word has that prefix, so each gets a space
    backend.decoder = decoders.Sequence([with_spaces, decoders.Fuse(), decoders.Replace(Regex(f" ?{EOS} ?"), "\n")])
    return backend


def _from_pieces(tokenizer: Pieces) -> Any:
    """The vocabulary gets real spaces in place of SentencePiece's ▁, so that a ▁ in a text is not read as one."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.data)  # type: ignore[attr-defined]
    backend = Backend(_piece_model(proto, tokenizer))
    rules = proto.normalizer_spec
    steps: list[Any] = []
    undo: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        undo.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(steps)
    symbols = [piece.piece.replace(Pieces.MARK, " ") for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    if symbols and isinstance(backend.model, models.BPE):  # each is one token wherever it stands, without a merge
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
        backend.model.ignore_merges = True
    backend.decoder = decoders.Sequence(undo)
    return backend


def _piece_model(proto: Any, tokenizer: Pieces) -> Any:
    training = proto.trainer_spec
    scored = [(piece.piece.replace(Pieces.MARK, " "), piece.score) for piece in proto.pieces]
    if training.model_type == training.UNIGRAM:
        return models.Unigram(scored, tokenizer.unknown, training.byte_fallback)

    # SentencePiece's BPE lists no merges. It joins any two pieces that make a third, the highest score first.
    vocab = {piece: i for i, (piece, _) in enumerate(scored)}
    merges = []
    for piece, _ in sorted(scored, key=lambda pair: -pair[1]):
        if proto.pieces[vocab[piece]].type == proto.SentencePiece.NORMAL:
            halves = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
            merges += [(left, right) for left, right in halves if left in vocab and right in vocab]
    unknown = tokenizer.model.id_to_piece(training.unk_id)
    return models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback)
