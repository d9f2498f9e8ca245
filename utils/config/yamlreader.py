"""Options in YAML. Scalars are read as text and converted as flags are, so `1e-3` and `no` mean what they do there."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import Refusal
from .yamlfile import shown, with_exponents

PRESETS = {file.stem: file for file in sorted(Path(__file__).parent.glob("presets/*.yaml"))}

MAX_SIZE = 5_000_000  # bytes. A run's config.yaml grows with each change of its options.
MAX_DEPTH = 10  # of nested lists and mappings, counting the config's own mapping
VALUE_SIZE = 10  # what each key or value counts besides its text, since it takes time to read however short it is
_TOO_LARGE = f"at most {MAX_SIZE:,} bytes with its aliases written out, and {MAX_DEPTH} levels of nesting"
# The options whose values keep YAML's own types and keys, because they go to a user's code or hold paths.
WITH_FIELDS = "model_args", "optim_args", "data_args", "model_config"
_TYPED = *WITH_FIELDS, "overrides_of_model_config", "mix"

# libyaml reads a long text many times faster. But its messages say less, and it refuses the escape in "caf\uDCE9".
_Loader = with_exponents(yaml.SafeLoader)
_FastLoader = with_exponents(getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _read(text: bytes, depth: int = 0, typed: bool = False) -> Any:
    """Raises OverflowError beyond the limits."""
    loader = _FastLoader if len(text) > 20_000 and rb"\uDC" not in text else _Loader
    try:
        if len(text) <= MAX_SIZE and _is_within_limits(text, loader):
            return _plain(yaml.compose(text, loader), depth, typed)
    except (ValueError, LookupError, OverflowError):  # PyYAML hands "\Uffffffff" to chr(), and 0x_ to int()
        raise yaml.YAMLError("a number or an escape is not valid; put that value in single quotes") from None
    raise OverflowError


def _is_within_limits(text: bytes, loader: Any) -> bool:
    """Goes by the parser's events, since building nodes recurses on brackets, and aliases can grow exponentially."""
    size = 0
    sizes: dict[str | None, int] = {}  # by anchor
    opened = []  # the anchor of each list or mapping that is still open, and the size at its start
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            sizes[event.anchor] = MAX_SIZE  # until it ends: it would contain itself
            size += VALUE_SIZE
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = VALUE_SIZE + len(event.value)
            size += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, VALUE_SIZE)
        if size > MAX_SIZE or len(opened) > MAX_DEPTH:
            return False
    return True


def _plain(node: yaml.Node | None, depth: int, typed: bool) -> Any:
    """The node as lists, dicts and strings, with keys spelt as flags are.

    If `typed`, and within the options in _TYPED, numbers and booleans keep their types, and keys their spelling.
    """
    if node is None:
        return None
    if node.tag.endswith(":null"):
        return "" if depth == 1 and not node.value else None  # `option:` has lost its value, unlike `option: null`
    has_custom_tag = not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag
    if depth > MAX_DEPTH or has_custom_tag:
        raise yaml.YAMLError(f"{_line(node)} is nested too deeply or has a tag; options are plain values")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1, typed) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        values: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"the key on {_line(key)} is a list or a mapping; write `option: value`")
            name = key.value if typed else key.value.lstrip("-").replace("-", "_")
            if name in values:
                raise yaml.YAMLError(f"duplicate key {shown(name)!r} on {_line(key)}; keep one of the two")
            values[name] = _plain(value, depth + 1, typed or name.partition(".")[0] in _TYPED)
        return values
    if typed and node.tag.endswith((":int", ":float", ":bool")):
        if len(node.value) > 100:
            raise yaml.YAMLError(f"{_line(node)} has a number of over 100 digits; if it is a text, put it in quotes")
        return yaml.constructor.SafeConstructor().construct_object(node)
    return node.value


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"


def read_inline(value: Any, typed: bool = False) -> Any:
    """A flag's text as YAML, or None if it is not YAML. Any other value has been read already."""
    if not isinstance(value, str):
        return value
    try:
        return _read(value.encode(errors="surrogatepass"), depth=1, typed=typed)  # as deep as in a file
    except OverflowError:
        raise ValueError(f"YAML of {_TOO_LARGE}") from None
    except yaml.YAMLError:
        return None


def read_config(name: str, keep_empty: bool = False) -> dict[str, Any]:
    """The options in a file or a preset. Those that are null or empty are left out, or kept as None and ""."""
    file = Path(name) if Path(name).is_file() else PRESETS.get(name, Path(name))
    try:
        with file.open("rb") as stream:
            values = _read(stream.read(MAX_SIZE + 1)) or {}  # it may be a corpus, or a pipe without an end
    except OverflowError:
        raise Refusal(f"{name} is too large: a config has {_TOO_LARGE}. Check the path, or shorten it.") from None
    except OSError as error:
        raise Refusal(f"--config={name}: {error.strerror}. Give a YAML file or one of: {', '.join(PRESETS)}") from None
    except yaml.reader.ReaderError as error:
        raise Refusal(f"{name} is not UTF-8 text at offset {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = shown(error.problem, 160)
        raise Refusal(f"{name}, line {line}: {problem}. Write `option: value`, indented by spaces.") from None
    except yaml.YAMLError as error:
        raise Refusal(f"{name}: {error}") from None
    if not isinstance(values, dict):
        raise Refusal(f"{name} holds no options. Write one `option: value` on each line.")
    return {key: value for key, value in values.items() if keep_empty or value not in (None, "")}
