"""Works out whether a site has a privacy `Budget`, which only its train block is given.

Sums and the first evaluation come before any block. An evaluation can wait for one. For whatever
cannot wait, the rule goes by the Budgets that the process has, and by what the job knows.
"""

import gc
import sys
import threading
from collections.abc import Callable, Collection
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.records import PrivacySpent
from fedscaffold.errors import InvalidRequest

T = TypeVar("T")

_KINDS = ("evaluations", "metrics", "sums")

engines: WeakSet[object] = WeakSet()
"""Opacus's, with any of which a site may yet make a Budget."""

_alive: WeakSet["BudgetTerms"] = WeakSet()
_alive_lock = threading.Lock()
# What was unprotected for each address and member that a thread has trained under a Budget. It
# outlasts the Budget, which a function that trains may drop before a refit.
_trained: WeakKeyDictionary[threading.Thread, dict[tuple[str, str], frozenset[str]]]
_trained = WeakKeyDictionary()


def why_withheld(kind: str) -> str:
    return f"its {kind} have no noise, and are sent only with Budget(unprotected=[{kind!r}])"


class BudgetTerms:
    """What the rest of the SDK knows of one Budget, for as long as that exists.

    Attributes:
        has_spent: Whether the ledger has at least that much.
        user: The job and the member that last trained under it.
    """

    def __init__(
        self, unprotected: Collection[str], has_spent: Callable[[PrivacySpent], bool]
    ) -> None:
        if not isinstance(unprotected, Collection) or any(k not in _KINDS for k in unprotected):
            raise InvalidRequest(
                f"unprotected must be a list of any of {listed(_KINDS)}, not {quoted(unprotected)}"
            )
        self.unprotected, self.has_spent = frozenset(unprotected), has_spent
        self.thread = threading.current_thread()
        self.user: tuple[str, str] | None = None
        with _alive_lock:
            _alive.add(self)

    def may_belong_to(self, job: str, member: str) -> bool:
        is_here = self.thread is threading.current_thread()
        if self.user is None:  # the main thread may make it for a site in another
            return is_here or self.thread is threading.main_thread()
        return self.user[1] == member or (is_here and self.user[0] != job)


class BudgetRule:
    """What one `Client` may send without noise.

    Attributes:
        spent: The most that the member is known to have reported.
    """

    def __init__(self, address: str, job: str, member: str, spent: PrivacySpent | None) -> None:
        self._site, self._job, self._member = (address, member), job, member
        self._unprotected: frozenset[str] | None = None  # None without a Budget
        self._is_known = False
        self.has_trained_privately = self._uses_torch = False
        self.spent = spent

    def objection_to(self, terms: BudgetTerms | None) -> tuple[str, str] | None:
        """Why training under `terms` would falsify the job's ε, and a remedy for the site alone."""
        if terms is None and (self.has_trained_privately or self.spent is not None):
            why = "its epsilon would not cover a round without its Budget"
            return why, "; go on with the Budget, or train in a new job"
        if terms and self.spent and not terms.has_spent(self.spent):
            remedy = "restore the ledger, and keep to one accountant"
            why = "its ledger has less than it has reported spending"
            return why, f" (epsilon {self.spent.epsilon:.3g}); {remedy}"
        return None

    def note_block(self, terms: BudgetTerms | None) -> None:
        trained = _trained.setdefault(threading.current_thread(), {})
        self._is_known, self.has_trained_privately = True, terms is not None
        if terms is None:
            self._unprotected = None
            trained.pop(self._site, None)
        else:
            self._unprotected = trained[self._site] = terms.unprotected
            terms.thread, terms.user = threading.current_thread(), (self._job, self._member)

    def note_torch(self) -> None:
        self._uses_torch = True

    def note_update(self) -> None:
        """Notes an update from outside a block, which shows that no Budget is to come."""
        self._is_known = True

    def is_in_doubt(self) -> bool:
        """Whether the site's first block may yet show a Budget."""
        if self._is_known:
            return False
        if self._uses_torch and "opacus" in sys.modules:
            return True
        return bool(_in_use(lambda: len(engines))) or self._presumed() is not None

    def allows(self, kind: str) -> bool:
        if not self._is_known:
            self._unprotected = self._presumed()
        return self._unprotected is None or kind in self._unprotected

    def _presumed(self) -> frozenset[str] | None:
        def found() -> list[frozenset[str]]:
            with _alive_lock:
                return [t.unprotected for t in _alive if t.may_belong_to(self._job, self._member)]

        if lists := _in_use(found):
            return frozenset.intersection(*lists)
        earlier = _trained.get(threading.current_thread(), {}).get(self._site)
        return frozenset() if earlier is None and self.spent is not None else earlier


def _in_use(find: Callable[[], T]) -> T:
    """What `find` gives once garbage is collected, so that dropped objects never count."""
    if not (found := find()):
        return found
    gc.collect()
    return find()
