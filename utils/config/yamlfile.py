"""Options in YAML. Scalars are read as text and converted as flags are, so `1e-3` and `no` mean what they do there."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import Refusal

PRESETS = Path(__file__).parent / "presets"


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML follows YAML 1.1, where 1e-3 is a text for want of a dot.
_EXPONENT = re.compile(r"[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$")
yaml.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"), _Loader, _Dumper)


def plain(node: yaml.Node | None, depth: int = 0, typed: bool = False) -> Any:
    """Lists, dicts and texts. If `typed`, and below the key model_args, also numbers and booleans."""
    if node is None or node.tag.endswith(":null"):
        return None
    line = f"line {node.start_mark.line + 1}"
    if depth > 4 or not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise yaml.YAMLError(f"{line} is nested too deeply or has a tag; options are plain values")
    if isinstance(node, yaml.SequenceNode):
        return [plain(item, depth + 1, typed) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        values: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value) if typed else str(key.value).lstrip("-").replace("-", "_")
            if name in values:
                raise yaml.YAMLError(f"duplicate key {name!r} on line {key.start_mark.line + 1}; keep one of the two")
            values[name] = plain(value, depth + 1, typed or name == "model_args")
        return values
    if typed and node.tag.endswith((":int", ":float", ":bool")):
        return yaml.load(node.value, _Loader)
    return node.value


def read_inline(value: Any, typed: bool = False) -> Any:
    """A flag's text as YAML, or None if it is not YAML. Any other value has been read already."""
    if not isinstance(value, str):
        return value
    try:
        return plain(yaml.compose(value, _Loader), depth=1 if typed else 0, typed=typed)  # as deep as in a file
    except yaml.YAMLError:
        return None


def read_config(name: str) -> dict[str, Any]:
    """The options in a file or a preset. An empty value counts as not given."""
    presets = {preset.stem: preset for preset in sorted(PRESETS.glob("*.yaml"))}
    file = Path(name) if Path(name).is_file() else presets.get(name, Path(name))
    try:
        values = plain(yaml.compose(file.read_bytes(), _Loader)) or {}
    except OSError as error:
        raise Refusal(f"--config={name}: {error.strerror}. Give a YAML file or one of: {', '.join(presets)}") from None
    except yaml.reader.ReaderError as error:
        raise Refusal(f"{name} is not UTF-8 text at offset {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise Refusal(f"{name}, line {line}: {error.problem}. Write `option: value`, indented by spaces.") from None
    except yaml.YAMLError as error:
        raise Refusal(f"{name}: {error}") from None
    if not isinstance(values, dict):
        raise Refusal(f"{name} holds no options. Write one `option: value` on each line.")
    return {key: value for key, value in values.items() if value is not None}


def dump(given: dict[str, Any], derived: dict[str, Any]) -> str:
    """A file that read_config reads back as `given`, with the derived options as comments."""

    def text(values: dict[str, Any]) -> str:
        return yaml.dump(values, Dumper=_Dumper, sort_keys=False) if values else ""

    return text(given) + "\n# Derived:\n" + "".join(f"# {line}\n" for line in text(derived).splitlines())
