"""Writes a secret so that nobody else can ever read it, and a crash leaves no half of it."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fedscaffold.errors import InvalidRequest


@contextmanager
def private_file(path: Path, *, replace: bool = True) -> Iterator[IO[bytes]]:
    """Without `replace`, a file that is there by the end stands, so two writers agree on one."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def renew(path: Path, content: bytes) -> None:
    """Keeps the owner and mode, or a renewal by root would leave the service unable to read it."""
    target = path.resolve()
    with private_file(target) as file:
        file.write(content)
        with suppress(FileNotFoundError):
            old = target.stat()
            try:
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            except PermissionError:
                raise InvalidRequest(f"only root can replace {path} and keep its owner") from None
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
