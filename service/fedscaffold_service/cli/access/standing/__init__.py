"""`site run`: the one process that a hospital keeps running."""

import os
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fedscaffold._contract.checks import positive_number, quoted
from fedscaffold._contract.invitation import Invitation
from fedscaffold._tooling import site_folder
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.access.standing.job_queue import JobQueue
from fedscaffold_service.cli.access.standing.programs import SiteFolder
from fedscaffold_service.cli.access.standing.supervisor import Supervisor
from fedscaffold_service.cli.parameters import Setting
from fedscaffold_service.monitoring.logs import configure_logging

_POLL_SECONDS, _TICK_SECONDS = 2.0, 0.05


def run(
    invitation: Annotated[Path, typer.Argument(metavar="INVITATION", help="From `site invite`.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="For a job that names no program."),
    ] = None,
    policy: Annotated[Path | None, Setting("FILE", "The site's rules and programs.")] = None,
    state_dir: Annotated[
        Path | None, Setting("DIR", "The site's folder, if it is not the usual one for its name.")
    ] = None,
    parallel: Annotated[int, Setting("N", "How many jobs to run at once.", min=1)] = 1,
    patience: Annotated[
        float, Setting("SECONDS", "How long a job that waits for absent sites holds up the next.")
    ] = 60.0,
) -> None:
    """Run this site's program for each job that admits it, until SIGTERM or Ctrl-C.

    The program joins its job with Client.from_environment().
    """
    if os.name != "posix":
        raise InvalidRequest("`site run` needs Linux or macOS; on Windows, use Docker or WSL")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    queue = JobQueue(parallel, positive_number(patience, "--patience"))
    site = Supervisor(invitation, policy, command or [], queue)
    if not (commands := site.commands.values()):
        raise InvalidRequest("give a command after --, or a --policy that has [programs]")
    if missing := [words[0] for words in commands if not shutil.which(words[0])]:
        raise InvalidRequest(f"the command {quoted(missing[0])} is not found, or not executable")
    with (
        closing(SiteFolder(site_folder(Invitation.read(invitation).name, state_dir))) as folder,
        closing(site),
    ):
        configure_logging(as_json=False, level="info")
        while True:
            site.step(folder)
            next_poll = time.monotonic() + min(_POLL_SECONDS, patience / 4)
            while time.monotonic() < next_poll and not site.reap():
                time.sleep(_TICK_SECONDS)
