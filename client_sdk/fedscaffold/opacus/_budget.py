"""A limit on ε, held against an Opacus accountant whose history is kept in a ledger."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

from opacus import PrivacyEngine

from fedscaffold._contract.checks import quoted, real_number
from fedscaffold._contract.records import PrivacySpent
from fedscaffold.errors import InvalidRequest
from fedscaffold.opacus import _ledger
from fedscaffold.opacus._ledger import History, between, merged, step_count
from fedscaffold.opacus._look_ahead import LookAhead

# For each accountant, its ledger and how many of its first steps that holds. It outlives a Budget,
# which users may well build anew in each round.
_recorded: WeakKeyDictionary[object, tuple[Path, int]] = WeakKeyDictionary()


class Budget:
    """The most that a site may spend on its data, over all rounds and restarts.

    Building one gives the engine's accountant the steps in the ledger.

    Args:
        engine: The engine whose `make_private` wrapped the optimizer.
        epsilon: `math.inf` counts the steps and never stops them.
        ledger: A JSON file on storage that outlasts the site's process. The first round creates it.
    """

    def __init__(
        self, engine: PrivacyEngine, *, epsilon: float, delta: float, ledger: str | os.PathLike[str]
    ) -> None:
        if not isinstance(engine, PrivacyEngine):
            raise InvalidRequest(f"engine must be a PrivacyEngine, not a {type(engine).__name__}")
        self._epsilon = real_number(epsilon, "epsilon")
        self._delta = real_number(delta, "delta")
        if not self._epsilon > 0:
            raise InvalidRequest(f"epsilon must be above 0, not {quoted(epsilon)}")
        if not 0 < self._delta < 1:
            raise InvalidRequest(f"delta must be above 0 and below 1, not {quoted(delta)}")
        if not isinstance(ledger, str | os.PathLike) or Path(ledger).expanduser().is_dir():
            raise InvalidRequest(f"ledger must be the path of a file, not {quoted(ledger)}")
        self._path = Path(ledger).expanduser().resolve()
        self._engine, self._accountant = engine, engine.accountant
        self._look_ahead = LookAhead(self._epsilon, self._epsilon_of)
        self._restore()

    @property
    def spent(self) -> PrivacySpent:
        """All steps so far, those before a restart included."""
        return PrivacySpent(epsilon=self._epsilon_of(self._history), delta=self._delta)

    def __repr__(self) -> str:
        return f"<Budget of epsilon={self._epsilon}, delta={self._delta} in {self._path}>"

    @property
    def _history(self) -> History:
        return merged(self._accountant.history)

    @contextmanager
    def _spending(self) -> Iterator[None]:
        """The block's steps are on disk when it ends, however it ends."""
        with _ledger.locked(self._path):
            self._restore()
            try:
                yield
            finally:
                history = self._history
                _ledger.write(self._path, history)
                _recorded[self._accountant] = self._path, step_count(history)

    def _restore(self) -> None:
        path, recorded = _recorded.get(self._accountant, (self._path, 0))
        if path != self._path:
            raise InvalidRequest(f"this engine already counts its steps in the ledger {path}")
        stored, history = _ledger.read(path), self._history
        # A ledger that has shrunk under a running site is written again from memory.
        if step_count(stored) >= recorded:
            self._accountant.history = merged([*stored, *between(history, recorded)])
            _recorded[self._accountant] = path, step_count(stored)

    def _covers_last_step(self) -> bool:
        """Whether the step that the accountant has just counted may be taken."""
        return self._epsilon == math.inf or self._look_ahead.covers(self._history)

    def _forget_last_step(self) -> None:
        history = self._history
        self._accountant.history = between(history, 0, step_count(history) - 1)

    def _epsilon_of(self, history: History) -> float:
        if not history:
            return 0.0
        if any(noise == 0 for noise, _, _ in history):
            return math.inf
        if len(history) > 1 and self._accountant.mechanism() == "gdp":
            raise InvalidRequest(
                "the gdp accountant cannot add up steps of different noise or sample rates; "
                "use PrivacyEngine(accountant='prv') or 'rdp'"
            )
        accountant = copy.copy(self._accountant)
        accountant.history = history
        return max(float(accountant.get_epsilon(self._delta)), 0.0)
