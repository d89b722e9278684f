"""The `fedscaffold` command. Commands import heavy libraries only when they run."""

from typing import Annotated

import typer

import fedscaffold
from fedscaffold_service.cli.exits import run

app = typer.Typer(
    help="Federated learning with SCAFFOLD: run the service and manage its jobs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fedscaffold {fedscaffold.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    raise SystemExit(run(app))
