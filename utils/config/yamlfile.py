"""Options in YAML. Scalars are read as text and converted as flags are, so `1e-3` and `no` mean what they do there."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ..errors import Refusal

PRESETS = Path(__file__).parent / "presets"

# Limits of a config, and of any one option's value. A YAML alias counts as a copy of what it refers to.
MAX_CHARACTERS = 250_000
MAX_VALUES = 10_000
MAX_OPTIONS = 500  # in a config or on a command line
MAX_DEPTH = 4  # of nested lists and mappings, counting the config's own mapping
_MAX_DIGITS = 100
# The options whose values keep YAML's own types and keys, because they go to a model or hold paths.
_TYPED = "model_args", "model_config", "overrides_of_model_config", "mix"


class _Oversized(yaml.YAMLError):
    """Its message is the limit that was exceeded."""


class _Loader(yaml.SafeLoader):
    """It stops at a limit while it reads: PyYAML recurses on brackets, and aliases of aliases grow exponentially."""

    depth = values = characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.depth > MAX_DEPTH + 1:  # only to stop the recursion: plain() applies the exact limit
            raise _Oversized(f"{MAX_DEPTH} levels of nesting")
        is_alias = self.check_event(yaml.AliasEvent)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1

        uncounted = [node]
        while uncounted:
            part = uncounted.pop()
            self.values += 1
            if isinstance(part, yaml.ScalarNode):
                self.characters += len(part.value)
            elif is_alias and isinstance(part, yaml.SequenceNode):
                uncounted += part.value
            elif is_alias and isinstance(part, yaml.MappingNode):
                uncounted += chain.from_iterable(part.value)
            if self.values + len(uncounted) > MAX_VALUES or self.characters > MAX_CHARACTERS:
                raise _Oversized(f"{MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters, with aliases written out")
        return node


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML follows YAML 1.1, in which 1e-3 is a string because it has no dot.
_EXPONENT = re.compile(r"[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$")
yaml.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"), _Loader, _Dumper)


def plain(node: yaml.Node | None, depth: int = 0, typed: bool = False) -> Any:
    """The node as lists, dicts and strings, with keys spelt as flags are.

    If `typed`, and within the options in _TYPED, numbers and booleans keep their types, and keys their spelling.
    """
    if node is None or node.tag.endswith(":null"):
        return None
    line = f"line {node.start_mark.line + 1}"
    has_custom_tag = not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag
    if depth > MAX_DEPTH or has_custom_tag:
        raise yaml.YAMLError(f"{line} is nested too deeply or has a tag; options are plain values")
    if isinstance(node, yaml.SequenceNode):
        return [plain(item, depth + 1, typed) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        values: dict[str, Any] = {}
        for key, value in node.value:
            key_line = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"the key on {key_line} is a list or a mapping; write `option: value`")
            name = key.value if typed else key.value.lstrip("-").replace("-", "_")
            if name in values:
                raise yaml.YAMLError(f"duplicate key {shown(name)!r} on {key_line}; keep one of the two")
            values[name] = plain(value, depth + 1, typed or name in _TYPED)
        return values
    if typed and node.tag.endswith((":int", ":float", ":bool")):
        if len(node.value) > _MAX_DIGITS:
            raise yaml.YAMLError(f"{line} has a number of over {_MAX_DIGITS} digits; if it is a text, put it in quotes")
        return yaml.load(node.value, _Loader)
    return node.value


def shown(value: object, width: int = 80) -> str:
    """For a message: a long text loses its middle."""
    text = str(value)
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"


def _read(text: str | bytes, depth: int = 0, typed: bool = False) -> Any:
    try:
        return plain(yaml.compose(text, _Loader), depth, typed)
    except (ValueError, OverflowError):  # PyYAML hands "\Uffffffff" to chr(), and 0x_ to int()
        raise yaml.YAMLError("a number or an escape is not valid; put that value in single quotes") from None


def read_inline(value: Any, typed: bool = False) -> Any:
    """A flag's text as YAML, or None if it is not YAML. Any other value has been read already."""
    if not isinstance(value, str):
        return value
    try:
        return _read(value, depth=1 if typed else 0, typed=typed)  # as deep as in a file
    except _Oversized as limit:
        raise ValueError(f"YAML with at most {limit}") from None
    except yaml.YAMLError:
        return None


def read_config(name: str, keep_empty: bool = False) -> dict[str, Any]:
    """The options in a file or a preset. An empty value counts as not given, or is kept as None."""
    presets = {preset.stem: preset for preset in sorted(PRESETS.glob("*.yaml"))}
    file = Path(name) if Path(name).is_file() else presets.get(name, Path(name))
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CHARACTERS + 1)  # it may be a corpus, or a pipe without an end
        if len(content) > MAX_CHARACTERS:
            raise _Oversized(f"{MAX_CHARACTERS:,} bytes")
        values = _read(content) or {}
        if isinstance(values, dict) and len(values) > MAX_OPTIONS:
            raise _Oversized(f"{MAX_OPTIONS} options")
    except _Oversized as limit:
        raise Refusal(f"{name} is too large: a config has at most {limit}. Check the path, or shorten it.") from None
    except OSError as error:
        raise Refusal(f"--config={name}: {error.strerror}. Give a YAML file or one of: {', '.join(presets)}") from None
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
    return {key: value for key, value in values.items() if keep_empty or value is not None}


def dump(given: dict[str, Any], derived: dict[str, Any]) -> str:
    """A file that read_config reads back as `given`, with the derived options as comments."""

    def text(values: dict[str, Any]) -> str:
        return yaml.dump(values, Dumper=_Dumper, sort_keys=False) if values else ""

    comments = "".join(f"# {line}\n" for line in text(derived).splitlines())
    return f"{text(given)}\n# Derived:\n{comments}"
