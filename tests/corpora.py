"""Writing a corpus, and reading it in this process."""

from helpers import options

from utils.text.corpus import load_corpus


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def load(data, **changes):
    return load_corpus(options(data=str(data), **changes))


def texts(data, **changes):
    return {name: bytes(split.tokens).decode() for name, split in load(data, **changes).splits.items()}


def whole(data, **changes):
    found = texts(data, **changes)
    return found["train"] + found["valid"]
