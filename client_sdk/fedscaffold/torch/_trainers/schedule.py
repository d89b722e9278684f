"""Puts learning-rate schedulers where a round begins, however the site came to that round."""

import copy
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from fedscaffold._contract.files import replacing
from fedscaffold.errors import CorruptData, InvalidRequest

_VERSION = 1


class Schedule:
    """The schedulers' place in a job, where a site may restart, sit out a round or repeat one.

    Build it before the first step.
    """

    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        replay: Callable[[int], None] | None,
    ) -> None:
        """`replay(n)` steps the schedulers as the round after `n` others would.

        It is None if they depend on more than the count of steps. Only a file can restore those.
        """
        self._optimizers, self._schedulers, self._replay = optimizers, schedulers, replay
        self._start = self._state()
        self._rounds = 0

    @property
    def follows_rounds(self) -> bool:
        return self._replay is not None and bool(self._schedulers)

    def move_to(self, rounds: int) -> None:
        """Moves the schedulers to where `rounds` whole rounds would have left them."""
        if self._replay is not None and self._schedulers:
            if rounds < self._rounds:
                self.rewind()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # none is due
                for earlier in range(self._rounds, rounds):
                    self._replay(earlier)
        elif self._schedulers and rounds and not self._rounds:
            warnings.warn(
                "this site starts after round 1, and its learning-rate schedule does not follow "
                "from the round's number, so it starts afresh; state_dir keeps it across restarts",
                stacklevel=1,
            )
        self._rounds = rounds

    def rewind(self) -> None:
        self._restore(self._start)
        self._rounds = 0

    def count_round(self) -> None:
        self._rounds += 1

    def save(self, state_dir: str | os.PathLike[str]) -> None:
        if self._replay is None and self._schedulers:
            content = {"version": _VERSION, "rounds": self._rounds, "kinds": self._kinds()}
            # A rate from a function such as np.cos would keep `read` from loading the file.
            content |= tree_map_only(np.generic, lambda number: number.item(), self._state())
            with replacing(_path(state_dir), sole_writer=True) as draft, draft.open("wb") as file:
                torch.save(content, file)

    def read(self, state_dir: str | os.PathLike[str]) -> dict[str, Any] | None:
        """What `save` wrote, for `resume`."""
        path = _path(state_dir)
        if self._replay is not None or not path.exists():
            return None
        try:
            content: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
            version, kinds = content["version"], content["kinds"]
        except Exception as error:  # torch raises a different kind for each damage
            raise CorruptData(
                f"{path} is damaged, or a scheduler's state has more than numbers, text and "
                f"tensors ({type(error).__name__}); delete it to start the schedule afresh"
            ) from error
        if (version, kinds) != (_VERSION, self._kinds()):
            raise InvalidRequest(
                f"{path} holds other schedulers, or has a newer format; "
                "delete it to start the schedule afresh"
            )
        return content

    def resume(self, saved: dict[str, Any]) -> None:
        self._restore(saved)
        self._rounds = saved["rounds"]

    def _kinds(self) -> list[str]:
        return [type(scheduler).__name__ for scheduler in self._schedulers]

    def _state(self) -> dict[str, Any]:
        groups = [
            [{key: value for key, value in group.items() if key != "params"} for group in groups]
            for groups in (optimizer.param_groups for optimizer in self._optimizers)
        ]
        schedulers = [scheduler.state_dict() for scheduler in self._schedulers]
        return copy.deepcopy({"groups": groups, "schedulers": schedulers})

    def _restore(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        for scheduler, kept in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(kept)
        for optimizer, groups in zip(self._optimizers, state["groups"], strict=True):
            # Fine-tuning may have added groups since.
            for group, kept in zip(optimizer.param_groups, groups, strict=False):
                group.update(kept)


def _path(state_dir: str | os.PathLike[str]) -> Path:
    return Path(state_dir).expanduser() / "schedule.pt"
