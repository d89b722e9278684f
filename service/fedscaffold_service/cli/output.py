"""Prints tables and JSON. Names come from other machines, so nothing here reads markup."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated

import typer
from rich.cells import cell_len

from fedscaffold._contract.checks import printable
from fedscaffold_service.report.amounts import byte_size as byte_size
from fedscaffold_service.report.amounts import cell as cell
from fedscaffold_service.report.amounts import counted as counted

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def say(text: str = "") -> None:
    typer.echo(printable(text))


def warn(text: str) -> None:
    typer.echo(f"warning: {printable(text)}", err=True)


def print_json(value: object, *, one_line: bool = False) -> None:
    typer.echo(json.dumps(value, indent=None if one_line else 2, default=vars))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, never cut to the terminal's width: a name can be copied or searched for."""
    lines = [[cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        padded = (text + " " * (w - cell_len(text)) for text, w in zip(line, widths, strict=True))
        typer.secho("  ".join(padded).rstrip(), bold=index == 0 or None)


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
