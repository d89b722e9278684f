"""Replaces a file so that a crash leaves the old one or the new one, whole."""

import errno
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from fedscaffold.errors import InvalidRequest


@contextmanager
def replacing(
    path: Path,
    *,
    keep: Literal["mode", "owner and mode"] | None = None,
    overwrite: bool = True,
    sole_writer: bool = False,
) -> Iterator[Path]:
    """Gives a draft that nobody else can read, which is on disk as `path` after a clean exit.

    A destination that cannot be written fails on entry, ahead of the work. Errors name `path`.

    Args:
        keep: What carries over from the old file, which may be behind a link. A file gets mode
            600 otherwise, except that under "mode" a new one is as any other that the user makes.
        overwrite: Without it, a file that is there by the end stands, so two writers agree on one.
        sole_writer: Any other draft is a killed writer's, and is removed.
    """
    target = Path(os.path.realpath(path)) if keep else path
    prefix = f".{target.name}." if sole_writer else ".fedscaffold-"
    try:
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if sole_writer:
            _remove_drafts(target.parent, prefix)
        with tempfile.TemporaryDirectory(".partial", prefix, target.parent) as folder:
            draft = Path(folder, target.name)
            draft.touch(0o666 if keep == "mode" else 0o600)
            old = target.stat() if keep and target.exists() else None
            mode = stat.S_IMODE((old or draft.stat()).st_mode)
            yield draft
            with draft.open("rb+") as written:
                if old and keep == "owner and mode":
                    _give_owner(draft, old, path)
                draft.chmod(mode)
                sync_file(written.fileno())
            with suppress(FileExistsError):
                (os.replace if overwrite else os.link)(draft, target)
        sync_directory(target.parent)
    except BrokenPipeError:  # of what the block printed
        raise
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def make_directory(path: Path, mode: int = 0o777) -> None:
    missing = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(mode, parents=True, exist_ok=True)
    for directory in missing:
        sync_directory(directory.parent)


def sync_file(descriptor: int) -> None:
    """Flushes a file to the disk. On macOS, `os.fsync` would leave it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # a network share
                raise
    os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


def _remove_drafts(directory: Path, prefix: str) -> None:
    for entry in directory.iterdir():
        if entry.name.startswith(prefix) and entry.name.endswith(".partial"):
            shutil.rmtree(entry, ignore_errors=True)


def _give_owner(draft: Path, old: os.stat_result, path: Path) -> None:
    new = draft.stat()
    if (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid):  # as on Windows, which has no chown
        return
    try:
        os.chown(draft, old.st_uid, old.st_gid)
    except PermissionError:
        raise InvalidRequest(f"only root can replace {path} and keep its owner") from None
