"""A limit on ε, checked against an Opacus accountant whose history is kept in a ledger."""

import math
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from opacus import PrivacyEngine
from opacus.accountants import PRVAccountant, RDPAccountant

from fedscaffold._contract.checks import quoted, real_number
from fedscaffold._contract.records import PrivacySpent
from fedscaffold._site.budget_rule import BudgetTerms, engines
from fedscaffold.errors import InvalidRequest
from fedscaffold.opacus import _ledger
from fedscaffold.opacus._ledger import History, between, joined, merged, step_count
from fedscaffold.opacus._look_ahead import LookAhead

# For each accountant, its ledger and the steps last seen there. It outlives a Budget, which users
# may well build anew in each round.
_recorded: WeakKeyDictionary[object, tuple[Path, History]] = WeakKeyDictionary()

_ROUNDING = 1e-3  # of an ε that another machine has worked out


class Budget:
    """The most that a site may spend on its data, over all rounds and restarts.

    Building one gives the engine's accountant the steps in the ledger.

    Args:
        engine: The engine whose `make_private` wrapped the optimizer.
        epsilon: `math.inf` counts the steps and never stops them.
        ledger: A JSON file on storage that outlasts the site's process. The first round creates it.
        unprotected: Which of "evaluations", "metrics" and "sums" the site sends, without noise.
    """

    def __init__(
        self,
        engine: PrivacyEngine,
        *,
        epsilon: float,
        delta: float,
        ledger: str | os.PathLike[str],
        unprotected: Collection[str] = (),
    ) -> None:
        if not isinstance(engine, PrivacyEngine):
            raise InvalidRequest(f"engine must be a PrivacyEngine, not a {type(engine).__name__}")
        limit = PrivacySpent(
            epsilon=real_number(epsilon, "epsilon"), delta=real_number(delta, "delta")
        )
        if not limit.epsilon > 0:
            raise InvalidRequest(f"epsilon must be above 0, not {quoted(epsilon)}")
        if not 0 < limit.delta < 1:
            raise InvalidRequest(f"delta must be above 0 and below 1, not {quoted(delta)}")
        if not isinstance(ledger, str | os.PathLike) or Path(ledger).expanduser().is_dir():
            raise InvalidRequest(f"ledger must be the path of a file, not {quoted(ledger)}")
        self._account = Account(engine, limit, Path(ledger).expanduser().resolve(), unprotected)

    @property
    def spent(self) -> PrivacySpent:
        """All steps so far, those before a restart included."""
        return self._account.spent

    def __repr__(self) -> str:
        return f"<Budget of {self._account}>"


def account_of(budget: object) -> "Account":
    if not isinstance(budget, Budget):
        raise InvalidRequest(f"privacy must be a Budget, not a {type(budget).__name__}")
    return budget._account


class Account:
    """The inside of a `Budget`, through which a training block counts and spends its steps."""

    def __init__(
        self, engine: PrivacyEngine, limit: PrivacySpent, path: Path, unprotected: Collection[str]
    ) -> None:
        self._epsilon, self._delta, self._path = limit.epsilon, limit.delta, path
        self.engine, self._accountant = engine, engine.accountant
        self._look_ahead = LookAhead(self._epsilon, self._epsilon_of)
        self._last_epsilon: tuple[History, float, float] = [], self._delta, 0.0
        self._restore()
        self.terms = BudgetTerms(unprotected, self._has_spent)

    @property
    def spent(self) -> PrivacySpent:
        return PrivacySpent(epsilon=self._epsilon_of(self._history), delta=self._delta)

    def __str__(self) -> str:
        return f"epsilon={self._epsilon}, delta={self._delta} in {self._path}"

    @property
    def _history(self) -> History:
        """All steps. An accountant can lose some, so it is believed only for those it adds."""
        _, recorded = _recorded[self._accountant]
        return merged([*recorded, *between(self._accountant.history, step_count(recorded))])

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Locks the ledger, which gets any steps from outside a block first."""
        with _ledger.locked(self._path):
            self._restore()
            self._record(self._history)
            try:
                yield
            finally:
                self._restore()
                self._record(self._history)

    def _restore(self) -> None:
        """Adds the ledger's steps to those in memory, which stand even if the ledger has shrunk."""
        path, recorded = _recorded.get(self._accountant, (self._path, []))
        if path != self._path:
            raise InvalidRequest(f"this engine already counts its steps in the ledger {path}")
        stored = joined(_ledger.read(path), recorded)
        unrecorded = between(self._accountant.history, step_count(recorded))
        self._accountant.history = merged([*stored, *unrecorded])
        _recorded[self._accountant] = path, stored

    def _record(self, history: History) -> None:
        # In this order, an interrupt may count a step twice, but loses none.
        _ledger.write(self._path, history)
        self._accountant.history = list(history)
        _recorded[self._accountant] = self._path, history

    def counted_by(self, hook: Callable[[], None]) -> History:
        """What Opacus's hook counts. An accountant pops its history, and may then raise."""
        history = self._history
        try:
            self._accountant.history = []
            hook()
            return merged(self._accountant.history)
        finally:
            self._accountant.history = history

    def spend(self, step: History) -> bool:
        """Puts the step on disk, ahead of its taking, if the budget covers it."""
        history = merged([*self._history, *step])
        if fits := self._epsilon == math.inf or self._look_ahead.covers(history):
            self._record(history)
        return fits

    def _has_spent(self, spent: PrivacySpent) -> bool:
        self._restore()
        delta = spent.delta if 0 < spent.delta < 1 else self._delta
        return self._epsilon_of(self._history, delta) >= spent.epsilon * (1 - _ROUNDING)

    def _epsilon_of(self, history: History, delta: float | None = None) -> float:
        delta = delta or self._delta
        if not history:
            return 0.0
        if any(noise == 0 for noise, _, _ in history):
            return math.inf
        if self._last_epsilon[:2] != (history, delta):
            # Only these two give a bound. Opacus says of "gdp" that it can underestimate.
            counter = RDPAccountant() if self._accountant.mechanism() == "rdp" else PRVAccountant()
            counter.history = history
            self._last_epsilon = history, delta, max(float(counter.get_epsilon(delta)), 0.0)
        return self._last_epsilon[2]


_build_engine = PrivacyEngine.__init__


@wraps(_build_engine)
def _build_and_note(engine: PrivacyEngine, *args: Any, **kwargs: Any) -> None:
    _build_engine(engine, *args, **kwargs)
    engines.add(engine)


# A site may make its Budget only in the loop, when it has evaluated model 0 already.
PrivacyEngine.__init__ = _build_and_note
