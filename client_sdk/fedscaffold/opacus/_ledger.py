"""The file that lists every private step a site has taken."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import filelock
import msgspec

from fedscaffold._contract.files import make_directory, replacing
from fedscaffold.errors import CorruptData, InvalidRequest, WrongState

History = list[tuple[float, float, int]]
"""Runs of equal steps, as Opacus keeps them: noise multiplier, sample rate and count."""

_FORMAT = "fedscaffold-privacy-ledger"
_VERSION = 1


class _Heading(msgspec.Struct):
    format: str
    version: int


class _Run(msgspec.Struct):
    noise_multiplier: Annotated[float, msgspec.Meta(ge=0)]
    sample_rate: Annotated[float, msgspec.Meta(gt=0)]
    steps: Annotated[int, msgspec.Meta(ge=1)]


class _Content(_Heading):
    history: list[_Run]


def read(path: Path) -> History:
    try:
        content = json.loads(path.read_bytes())
        heading = msgspec.convert(content, _Heading)
        if heading.format != _FORMAT:
            raise ValueError(f"its format is not {_FORMAT}")
        if heading.version == _VERSION:
            runs = msgspec.convert(content, _Content).history
            return merged((run.noise_multiplier, run.sample_rate, run.steps) for run in runs)
    except FileNotFoundError:
        return []
    except (ValueError, msgspec.ValidationError) as error:
        raise CorruptData(
            f"{path} is not a whole privacy ledger ({error}); restore it, "
            "since a new one would forget what was spent"
        ) from None
    raise InvalidRequest(
        f"{path} has format version {heading.version}; "
        f"this fedscaffold reads version {_VERSION}, so upgrade it"
    )


def write(path: Path, history: History) -> None:
    runs = [_Run(*run) for run in merged(history)]
    content = msgspec.json.format(msgspec.json.encode(_Content(_FORMAT, _VERSION, runs)))
    with replacing(path, sole_writer=True) as draft:
        draft.write_bytes(content + b"\n")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Locks the ledger, since two writers would each miss the other's steps."""
    make_directory(path.parent)
    lock = filelock.FileLock(path.with_name(f"{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise WrongState(f"another train block is using the privacy ledger {path}") from None
    try:
        yield
    finally:
        lock.release()


def merged(runs: Iterable[tuple[float, float, int]]) -> History:
    """Joins neighbouring runs of the same steps, and drops empty ones."""
    history: History = []
    for noise, rate, steps in runs:
        if history and history[-1][:2] == (noise, rate):
            steps += history.pop()[2]
        if steps:
            history.append((float(noise), float(rate), int(steps)))
    return history


def step_count(history: History) -> int:
    return sum(steps for _, _, steps in history)


def joined(first: History, second: History) -> History:
    """The steps of two histories that may start alike, with that start counted once."""
    shared = 0
    for one, other in zip(first, second, strict=False):
        if one[:2] == other[:2]:
            shared += min(one[2], other[2])
        if one != other:
            break
    return merged([*first, *between(second, shared)])


def between(history: History, start: int, stop: float = math.inf) -> History:
    """The steps from number `start`, counted from 0, up to `stop`."""
    runs, first = [], 0
    for noise, rate, steps in history:
        runs.append((noise, rate, int(max(min(first + steps, stop) - max(first, start), 0))))
        first += steps
    return merged(runs)
