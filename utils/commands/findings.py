"""What --inspect has found, for the screen."""

from typing import Any

from ..run.console import show, show_table
from ..run.metrics import Record

_SHOWN_ROWS = 16


def show_report(report: Record) -> None:
    before, rows, step = report["before"], report["rows"], report["step"]
    show(f"\nThe rows of step {step}, worst first:")
    for row in rows[:_SHOWN_ROWS]:
        show(f"\nrow {row['row']}: loss {row['loss']:.4f}, from {'; '.join(row['sources']) or 'an unknown file'}")
        show(f"  {row['excerpt']!r}")
        show("  worst tokens: " + ", ".join(f"{_spelt(token)} {token['loss']:.1f}" for token in row["worst_tokens"]))
    if len(rows) > _SHOWN_ROWS:
        show(f"\n{len(rows) - _SHOWN_ROWS:,} more rows are in inspect.json, which --logdir=DIR writes")

    show("")
    table = [["parameter", "gradient norm", "before", "update norm", "before", "weight norm"]]
    for name, now in report["parameters"].items():
        then: dict[str, Any] = before["parameters"][name] if before else {}
        norms = now["grad_norm"], then.get("grad_norm"), now["update_norm"], then.get("update_norm"), now["weight_norm"]
        table.append([name, *("-" if norm is None else f"{norm:.3g}" for norm in norms)])
    show_table(table)

    show("")
    for record in filter(None, (before, report)):
        line = f"step {record['step']}: loss {record['loss']:.4f}, gradient norm {record['grad_norm']:.4g}"
        show(f"{line}, skipped" if record["skipped"] else line)
    if rows and rows[0]["sources"]:
        show(f"The worst row, with a loss of {rows[0]['loss']:.4f}, is from {rows[0]['sources'][0]}")


def _spelt(token: Record) -> str:
    """A token that is only a part of a character has no text."""
    return f"id {token['id']}" if "\ufffd" in token["text"] else repr(token["text"])
