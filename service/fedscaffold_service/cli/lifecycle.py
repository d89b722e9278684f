"""`job configure`, `job finish` and `job delete`."""

import sys
from typing import Annotated, Any

import typer

from fedscaffold import Coordinator, InvalidOption, InvalidRequest
from fedscaffold_service.cli.arguments import JobName
from fedscaffold_service.cli.connecting import connected
from fedscaffold_service.cli.exits import FAILED
from fedscaffold_service.cli.job_options import default_option, given_options, with_option_flags
from fedscaffold_service.cli.output import say
from fedscaffold_service.cli.status import state_line


@connected
@with_option_flags(fixed=False)
def configure(
    coordinator: Coordinator,
    name: JobName,
    reset: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="Put an option back to its default. Repeatable."),
    ] = None,
    **flags: Any,
) -> None:
    """Change a job's options, or resume it.

    A failed job resumes, even with no option given. So does a finished one that gets more rounds.
    """
    options = given_options(flags)
    defaults = dict(map(default_option, reset or ()))
    if both := sorted(options.keys() & defaults.keys()):
        raise InvalidOption(f"--{both[0].replace('_', '-')} is both set and reset")
    job = coordinator.job(name)
    job.configure(**options, **defaults)
    say(f"Job {job.name} is configured; {state_line(job.status())}.")


@connected
def finish(coordinator: Coordinator, name: JobName) -> None:
    """End a job at its latest model, discarding the open round."""
    job = coordinator.job(name)
    job.finish()
    say(f"Job {job.name} ends at model {job.status().model}.")


@connected
def delete(
    coordinator: Coordinator,
    name: JobName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove a job with its models, variates and history."""
    job = coordinator.job(name)
    if not yes:
        if not sys.stdin.isatty():
            raise InvalidRequest("deleting a job cannot be undone; confirm it with --yes")
        if not typer.confirm(f"Delete job {job.name} with its models and history?"):
            raise typer.Exit(FAILED)
    job.delete()
    say(f"Job {job.name} is deleted.")
