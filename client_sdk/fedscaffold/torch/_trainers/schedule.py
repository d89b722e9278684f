"""Puts a trainer where a round begins, however the site came to that round."""

import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from fedscaffold._contract.files import make_directory, replacing
from fedscaffold._site.folders import PRIVATE
from fedscaffold.errors import CorruptData, InvalidRequest
from fedscaffold.torch._processes import Processes
from fedscaffold.torch._trainers.user_state import UserState

_VERSION = 1


class Progress(Protocol):
    """A trainer's counters."""

    @property
    def follows_counts(self) -> bool:
        """False if the schedulers depend on more than those, so that only a file restores them."""

    def replay(self, earlier_rounds: int) -> None:
        """Begins the epochs of a round that the site passes over, and steps the schedulers."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Schedule:
    """A trainer's place in a job, where a site may restart, sit out a round or repeat one.

    Build it before the first step, and anew when the job's length changes.
    """

    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        progress: Progress,
        job_rounds: int | None,
    ) -> None:
        self._optimizers, self._schedulers, self._progress = optimizers, schedulers, progress
        self.follows_rounds = progress.follows_counts and bool(schedulers)
        self._needs_file = bool(schedulers) and not self.follows_rounds
        self.is_by_hand = not schedulers
        self._start = self._state()
        self._kinds = [type(scheduler).__name__ for scheduler in schedulers]
        self._origin = [self._kinds, self._rates(), job_rounds if schedulers else None]
        self._rounds = 0

    def move_to(self, rounds: int) -> None:
        """Moves the trainer to where `rounds` whole rounds would have left it."""
        if self._needs_file and rounds and not self._rounds:
            warnings.warn(
                "this site starts after round 1, and its learning-rate schedule does not follow "
                "from the round's number, so it starts afresh; state_dir keeps it across restarts",
                stacklevel=1,
            )
        self._replay_until(rounds)

    def rewind(self) -> None:
        self._restore(self._start)
        self._rounds = 0

    def count_round(self) -> None:
        self._rounds += 1

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what a hook does to the rates meanwhile."""
        before = self._state()
        try:
            yield
        finally:
            self._restore(before)

    def save(
        self, directory: str | os.PathLike[str], user: UserState, processes: Processes
    ) -> None:
        own = {"progress": self._progress.state_dict(), "random": user.random_state()}
        by_process = processes.meet("saving the schedule", own)

        def write() -> None:
            self._write(directory, {"processes": by_process, "user": user.state_dict()})

        processes.from_first(write)

    def save_rates(self, directory: Path) -> None:
        """Saves the rates alone, if a hook sets them, since no round's number tells them."""
        if self.is_by_hand and (self._rates() != self._origin[1] or os.path.exists(directory)):
            make_directory(directory.parent.parent, PRIVATE)
            make_directory(directory)
            self._write(directory, {})

    def resume(
        self, directory: str | os.PathLike[str], user: UserState, processes: Processes
    ) -> None:
        """Goes to where `save` left off, if it has run."""
        if (saved := processes.from_first(lambda: self._read(_path(directory)))) is None:
            return
        by_process = saved.get("processes", [])
        if own := by_process and by_process[min(processes.rank, len(by_process) - 1)]:
            self._progress.load_state_dict(own["progress"])
        self._replay_until(saved["rounds"])
        if self._needs_file or saved.get("origin") == self._origin:
            self._restore(saved)
        if own:
            user.load_state_dict(saved["user"])
        if own and len(by_process) == processes.count:
            user.set_random_state(own["random"])

    def _write(self, directory: str | os.PathLike[str], more: dict[str, Any]) -> None:
        content: dict[str, Any] = self._state() | more | {"version": _VERSION}
        content |= {"rounds": self._rounds, "kinds": self._kinds, "origin": self._origin}
        if not self._needs_file:  # a hook may have set the rates, and the rest follows
            rates = [[{"lr": g.get("lr")} for g in groups] for groups in content["groups"]]
            content |= {"schedulers": [], "groups": rates}
        # A rate from a function such as np.cos would keep `_read` from loading the file.
        content = tree_map_only(np.generic, lambda number: number.item(), content)
        with replacing(_path(directory), sole_writer=True) as draft, draft.open("wb") as file:
            torch.save(content, file)

    def _read(self, path: Path) -> dict[str, Any] | None:
        if not path.exists():
            return None
        try:
            content: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
            version, kinds = content["version"], content["kinds"]
        except Exception as error:  # torch raises a different kind for each damage
            raise CorruptData(
                f"{path} is damaged, or a scheduler's state has more than numbers, text and "
                f"tensors ({type(error).__name__}); delete it to start the schedule afresh"
            ) from error
        if version != _VERSION or (self._needs_file and kinds != self._kinds):
            raise InvalidRequest(
                f"{path} holds other schedulers, or has a newer format; "
                "delete it to start the schedule afresh"
            )
        return content

    def _replay_until(self, rounds: int) -> None:
        if rounds < self._rounds and self.follows_rounds:
            self.rewind()
        for earlier in range(self._rounds, rounds):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # none is due
                self._progress.replay(earlier)
        self._rounds = rounds

    def _rates(self) -> list[str]:
        return [str(group.get("lr")) for each in self._optimizers for group in each.param_groups]

    def _state(self) -> dict[str, Any]:
        groups = [
            [{key: value for key, value in group.items() if key != "params"} for group in groups]
            for groups in (optimizer.param_groups for optimizer in self._optimizers)
        ]
        schedulers = [scheduler.state_dict() for scheduler in self._schedulers]
        return copy.deepcopy({"groups": groups, "schedulers": schedulers})

    def _restore(self, state: dict[str, Any]) -> None:
        for scheduler, kept in zip(self._schedulers, state["schedulers"], strict=False):
            scheduler.load_state_dict(copy.deepcopy(kept))
        for optimizer, groups in zip(self._optimizers, state["groups"], strict=True):
            # Fine-tuning may have added groups since.
            for group, kept in zip(optimizer.param_groups, groups, strict=False):
                group.update(copy.deepcopy(kept))


def _path(directory: str | os.PathLike[str]) -> Path:
    return Path(directory).expanduser() / "schedule.pt"
