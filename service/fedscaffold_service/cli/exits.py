"""Turns each way that a command can end into an exit status and, at most, one line."""

import io
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from fedscaffold._contract.checks import printable
from fedscaffold.errors import FedScaffoldError

FAILED, MISUSED, INTERRUPTED = 1, 2, 130

# Typer does not export this class, and its newer releases carry their own copy of click.
_UsageError: Any = typer.BadParameter.__base__


def run(app: typer.Typer, arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(arguments, prog_name="fedscaffold", standalone_mode=False)
        sys.stdout.flush()
    except _UsageError as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            error.show()
        else:
            command = error.ctx.command_path if error.ctx else "fedscaffold"
            # Some pairs of typer and click both add the same suggestion.
            message = re.sub(r"( Did you mean [^?]*\?)\1", r"\1", error.format_message())
            _report(f"{message} (see '{command} --help')")
        return MISUSED
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except FedScaffoldError as error:
        _report(str(error))
        return FAILED
    except MemoryError:
        _report("out of memory")
        return FAILED
    except OSError as error:
        _drop_unwritable_output()
        if not isinstance(error, BrokenPipeError):
            cause = error.strerror or str(error)
            _report(f"{error.filename}: {cause}" if error.filename else cause)
        return FAILED
    return status if isinstance(status, int) else 0


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP end the process as usual, but after its drafts have been removed."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        if not received:  # `timeout` signals twice, and the second must not cut the clean-up short
            received.append(number)
            raise SystemExit(128 + number)

    for number in signal.Signals:
        # Windows has no SIGHUP, and `nohup` asks for it to be ignored.
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, unwind)
    try:
        yield
    finally:
        if received:
            signal.signal(received[0], signal.SIG_DFL)
            signal.raise_signal(received[0])


def _report(message: str) -> None:
    line = " ".join(part.strip() for part in message.splitlines())
    print(f"error: {printable(line)}", file=sys.stderr)


def _drop_unwritable_output() -> None:
    # Python would try it again at exit, and print a traceback.
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
