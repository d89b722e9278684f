"""The `fedscaffold` command. Commands import heavy libraries only when they run."""

from typing import Annotated

import typer

import fedscaffold
from fedscaffold_service.cli import dashboard, demo
from fedscaffold_service.cli.access import credentials, health, sites, standing
from fedscaffold_service.cli.exits import run, unwinding_on_signals
from fedscaffold_service.cli.job import export, history, lifecycle, plot, status, watch
from fedscaffold_service.cli.parameters import add_command
from fedscaffold_service.cli.service import maintenance, serve

app = typer.Typer(
    help="Federated learning with SCAFFOLD: run the service and manage its jobs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
add_command(app, "demo", demo.demo)
add_command(app, "serve", serve.serve)
add_command(app, "dashboard", dashboard.dashboard)
add_command(app, "init", credentials.init)
add_command(app, "health", health.health)
add_command(app, "backup", maintenance.backup)
add_command(app, "restore", maintenance.restore)
add_command(app, "check", maintenance.check)

_job = typer.Typer(name="job", help="Create, follow and export jobs.", no_args_is_help=True)
app.add_typer(_job)
add_command(_job, "create", lifecycle.create)
add_command(_job, "list", status.list_jobs)
add_command(_job, "status", status.show_status)
add_command(_job, "watch", watch.watch)
add_command(_job, "history", history.history)
add_command(_job, "export", export.export)
add_command(_job, "plot", plot.plot)
add_command(_job, "report", plot.report)
add_command(_job, "configure", lifecycle.configure)
add_command(_job, "rollback", lifecycle.rollback)
add_command(_job, "fork", lifecycle.fork)
add_command(_job, "finish", lifecycle.finish)
add_command(_job, "delete", lifecycle.delete)

_member = typer.Typer(name="member", help="Manage a job's members.", no_args_is_help=True)
app.add_typer(_member)
add_command(_member, "list", status.list_members)
add_command(_member, "enroll", lifecycle.enroll)
add_command(_member, "evict", lifecycle.evict)
add_command(_member, "invite", sites.invite)

_site = typer.Typer(name="site", help="Invite sites, and run one.", no_args_is_help=True)
app.add_typer(_site)
add_command(_site, "invite", sites.invite_sites)
add_command(_site, "run", standing.run)
add_command(_site, "list", sites.list_sites)
add_command(_site, "add", sites.add)
add_command(_site, "revoke", sites.revoke)
add_command(_site, "fingerprint", sites.show_fingerprint)

_token = typer.Typer(name="token", help="Issue, revoke and rotate tokens.", no_args_is_help=True)
app.add_typer(_token)
add_command(_token, "issue", credentials.issue)
add_command(_token, "revoke", credentials.revoke)
add_command(_token, "rotate-admin", credentials.rotate_admin)
add_command(_token, "rotate-viewer", credentials.rotate_viewer)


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
    with unwinding_on_signals():
        raise SystemExit(run(app))
