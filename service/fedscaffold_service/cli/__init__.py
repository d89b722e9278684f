"""The `fedscaffold` command. Commands import heavy libraries only when they run."""

from typing import Annotated

import typer

import fedscaffold
from fedscaffold_service.cli import (
    backup,
    check,
    create,
    demo,
    export,
    health,
    history,
    init,
    invite,
    lifecycle,
    member,
    plot,
    restore,
    serve,
    status,
    tokens,
    watch,
)
from fedscaffold_service.cli.exits import run

app = typer.Typer(
    help="Federated learning with SCAFFOLD: run the service and manage its jobs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(serve.serve)
app.command()(init.init)
app.command()(health.health)
app.command()(backup.backup)
app.command()(restore.restore)
app.command()(check.check)

jobs = typer.Typer(help="Create, follow and export jobs.", no_args_is_help=True)
app.add_typer(jobs, name="job")
jobs.command("create")(create.create)
jobs.command("list")(status.list_jobs)
jobs.command("status")(status.show_status)
jobs.command("watch")(watch.watch)
jobs.command("history")(history.history)
jobs.command("export")(export.export)
jobs.command("plot")(plot.plot)
jobs.command("configure")(lifecycle.configure)
jobs.command("finish")(lifecycle.finish)
jobs.command("delete")(lifecycle.delete)

members = typer.Typer(help="Manage a job's members.", no_args_is_help=True)
app.add_typer(members, name="member")
members.command("list")(member.list_members)
members.command("enroll")(member.enroll)
members.command("evict")(member.evict)
members.command("invite")(invite.invite)

app.add_typer(tokens.app, name="token")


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
