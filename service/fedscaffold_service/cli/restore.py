"""`fedscaffold restore`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, Annotated

import typer

from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.option_groups import with_groups
from fedscaffold_service.cli.output import counted, local_time, say
from fedscaffold_service.cli.store_options import STANDARD_STREAM, Jobs, StoreOptions


@with_groups
def restore(
    where: StoreOptions,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A file from `backup`; - for standard input.")
    ],
    job: Jobs = None,
) -> None:
    """Add a backup's jobs to a store. It replaces none.

    A state directory must exist, if only empty, and its service must be stopped.
    """
    from fedscaffold_service.maintenance.restore import Backup

    with _opened(file) as source:
        backup = Backup(source, job or ())
        with where.opened(to_fill=True) as store:
            for record in backup.restore(store):
                say(f"Restored job {record.name!r} at model {record.model}.")
    say(f"Restored {counted(len(backup.jobs), 'job')} as of {local_time(backup.created_at)}.")


def _opened(file: str) -> AbstractContextManager[IO[bytes]]:
    if file != STANDARD_STREAM:
        return Path(file).expanduser().open("rb")
    if sys.stdin.isatty():
        raise InvalidRequest("standard input is a terminal; redirect it, or name a file")
    return nullcontext(sys.stdin.buffer)
