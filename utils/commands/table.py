"""--table: the rows of --compare, as a file."""

import csv
import io
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..run import outputs
from ..run.console import printable

Row = dict[str, Any]  # column -> a number, a text, or None


def shown(column: str, value: Any, is_option: bool) -> str:
    if value is None:
        return "-"
    if is_option or isinstance(value, str):
        return str(value)
    if column == "FLOPs":
        return f"{value:.3g}"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def check(args: Namespace, inputs: Namespace) -> None:
    if args.table and not args.table.endswith((".csv", ".md")):
        raise Refusal(f"--table={args.table} needs a name that ends in .csv or .md")
    if args.table:
        outputs.check(Path(args.table), f"--table={args.table}", inputs)


def write(path: Path, rows: list[Row], options: list[str]) -> None:
    """CSV has every digit."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    lines: list[list[Any]]
    if path.suffix == ".csv":
        lines = [columns, *([row.get(column) for column in columns] for row in rows)]
        csv.writer(text, lineterminator="\n").writerows(map(_no_formula, line) for line in lines)
    else:
        lines = [columns, *([shown(name, row.get(name), name in options) for name in columns] for row in rows)]
        header, *body = ("| " + " | ".join(map(_no_markup, line)) + " |\n" for line in lines)
        text.writelines([header, "|---" * len(columns) + "|\n", *body])
    with outputs.writing(path) as file:
        file.write(printable(text.getvalue()).encode())


def _no_formula(value: Any) -> Any:
    """A spreadsheet would run a text such as =cmd()."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value


def _no_markup(text: str) -> str:
    """An underscore within a word is plain text already."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("\n", " "))
