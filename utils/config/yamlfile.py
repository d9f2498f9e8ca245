"""Options in YAML. Scalars are read as text and converted as flags are, so `1e-3` and `no` mean what they do there."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import Refusal

PRESETS = Path(__file__).parent / "presets"


def plain(node: yaml.Node | None, depth: int = 0) -> Any:
    if node is None or node.tag.endswith(":null"):
        return None
    line = f"line {node.start_mark.line + 1}"
    if depth > 4 or not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise yaml.YAMLError(f"{line} is nested too deeply or has a tag; options are plain values")
    if isinstance(node, yaml.SequenceNode):
        return [plain(item, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        values: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value).lstrip("-").replace("-", "_")
            if name in values:
                raise yaml.YAMLError(f"duplicate key {name!r} on line {key.start_mark.line + 1}; keep one of the two")
            values[name] = plain(value, depth + 1)
        return values
    return node.value


def read_inline(value: Any) -> Any:
    """A flag's text as YAML, or None if it is none. A value that is no text has been read already."""
    try:
        return plain(yaml.compose(value, yaml.SafeLoader)) if isinstance(value, str) else value
    except yaml.YAMLError:
        return None


def read_config(name: str) -> dict[str, Any]:
    """The options in a file or a preset. An empty value counts as not given."""
    presets = {preset.stem: preset for preset in sorted(PRESETS.glob("*.yaml"))}
    file = Path(name) if Path(name).is_file() else presets.get(name, Path(name))
    try:
        values = plain(yaml.compose(file.read_bytes(), yaml.SafeLoader)) or {}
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
        return yaml.safe_dump(values, sort_keys=False) if values else ""

    return text(given) + "\n# Derived:\n" + "".join(f"# {line}\n" for line in text(derived).splitlines())
