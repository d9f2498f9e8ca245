"""Writing options as YAML, and in messages. yamlreader.py reads them."""

import re
from collections.abc import Container
from typing import Any

import yaml


def with_exponents(base: Any) -> Any:
    """PyYAML follows YAML 1.1, in which 1e-3 is a string because it has no dot."""
    ours: Any = type(base.__name__, (base,), {})
    exponent = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
    ours.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+0123456789"))
    return ours


_Dumper = with_exponents(yaml.SafeDumper)


def shown(value: object, width: int = 80) -> str:
    """For a message: a long text loses its middle."""
    is_too_long_to_spell = isinstance(value, int) and value.bit_length() > 1024
    text = "a number above 1e308" if is_too_long_to_spell else str(value)
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"


def _written(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False) if values else ""


def dump(options: dict[str, Any], derived: dict[str, Any], version: int, given: Container[str] = ()) -> str:
    """A file that read_config reads back as the options, of which the `given` are first. The derived are comments."""
    first = _written({name: value for name, value in options.items() if name in given})
    others = _written({name: value for name, value in options.items() if name not in given})
    comments = "".join(f"# {line}\n" for line in _written(derived).splitlines())
    text = f"{first}\n# From a preset, an earlier run or the defaults:\n{others}"
    return f"{text}\n# Format {version}\n# Derived:\n{comments}"
