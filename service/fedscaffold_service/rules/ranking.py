"""Which models a job keeps, and which of them is the best.

A job may keep 100,000, so nothing that a round needs looks at them all.
"""

import copy
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass
from itertools import takewhile

from fedscaffold_service.rules.ending import Publishing
from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.state import JobState


def drop_old_models(state: JobState, besides: Set[int | None], last: int | None = None) -> None:
    """Leaves `keep_models` of them, and those `besides`. Model `last` is the last to go."""
    keep, latest = state.options.keep_models, state.record.model
    old = list(takewhile(lambda number: number <= latest - keep, state.models))
    if last in old and last not in besides and keep > 1:
        old[old.index(last)] = latest - keep + 1
    for number in old:
        if number not in besides and number in state.models:
            state.models.remove(number)


@dataclass(frozen=True)
class Criterion:
    """What makes a model the best."""

    metric: str
    mode: str
    weighted: bool
    departed: frozenset[str]
    """The members that left before the latest model, or no longer evaluate. They do not count."""

    @classmethod
    def of(cls, state: JobState) -> "Criterion | None":
        if state.options.keep_best is None:
            return None
        out = state.members.group("retired") | state.members.group("evicted")
        departed = {n for n in out if state.members[n].departed_at < state.record.model}
        if state.members.sums["scorers"]:  # else the scores come another way, as under Flower
            departed.update(m.name for m in state.members.values() if m.trains_unscored)
        if state.members.sums["evaluating_only"]:  # they score the final model alone
            departed.update(m.name for m in state.members.values() if m.evaluates_only)
        return cls(
            *state.options.keep_best, state.options.weighted_eval_losses, frozenset(departed)
        )


class KeptModels:
    """The kept models at one moment, and how the best of them is chosen."""

    def __init__(self, state: JobState) -> None:
        self.latest = state.record.model
        self.criterion = Criterion.of(state)
        self._undone = state.record.undone
        self.publishing = Publishing.of(state)
        self.count = len(state.models)
        # All but a few, such as the best, are in one unbroken run up to the latest.
        self._older: list[int] = []
        for number in state.models:
            if self.latest - number + 1 == self.count - len(self._older):
                break
            self._older.append(number)
        self._run = range(self.latest + 1 - self.count + len(self._older), self.latest + 1)

    @property
    def models(self) -> list[int]:
        return [*self._older, *self._run]

    def up_to(self, number: int) -> "KeptModels":
        """These models without the later ones, as a rollback to that model will leave them."""
        earlier = copy.copy(self)
        earlier.latest = number
        return earlier

    def rules_out(self, number: int) -> bool:
        """Whether that model can never again be the best."""
        is_gone = number < self._run.start and number not in self._older
        return is_gone or any(first <= number <= last for first, last in self._undone)


Panel = tuple[float, int]
"""The sites that scored a model: how many of them count, and a hash of their names."""
_COORDINATOR: Panel = (math.inf, 0)


class Ranking:
    """The models in the order of their scores, among those that the same sites scored.

    The best is that of the largest such panel, and the coordinator's own scores outrank any.
    """

    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion
        self._scores: dict[int, tuple[Panel, float]] = {}
        """Each model's, negated if more is better."""
        self._heaps: defaultdict[Panel, list[tuple[float, int]]] = defaultdict(list)
        """They also hold outdated entries, which go when they reach the top."""
        self._entries = 0

    def update(self, results: Iterable[ModelResults]) -> None:
        criterion = self.criterion
        for each in results:
            self._scores.pop(each.model, None)
            scored = each.without(criterion.departed)
            if (score := scored.means(criterion.weighted).get(criterion.metric)) is None:
                continue
            sites = frozenset(scored.sites_behind(criterion.metric))
            panel = (len(sites - criterion.departed), hash(sites)) if sites else _COORDINATOR
            self._add(each.model, panel, score if criterion.mode == "min" else -score)

    def best(self, kept: KeptModels) -> int | None:
        """The best model, the earliest of equal ones, or None if no kept model has the metric."""
        if self._entries > 2 * kept.count + 16:
            scores, self._scores, self._entries = self._scores, {}, 0
            self._heaps.clear()
            for number, (panel, loss) in scores.items():
                if not kept.rules_out(number):
                    self._add(number, panel, loss)
        tops = ((panel[0], self._top(panel, kept)) for panel in self._heaps)
        return max(((size, n) for size, n in tops if n is not None), default=(0, None))[1]

    def _add(self, number: int, panel: Panel, loss: float) -> None:
        self._scores[number] = panel, loss
        heapq.heappush(self._heaps[panel], (loss, number))
        self._entries += 1

    def _top(self, panel: Panel, kept: KeptModels) -> int | None:
        heap, found, too_new = self._heaps[panel], None, []
        while heap and found is None:
            loss, number = heap[0]
            if self._scores.get(number) != (panel, loss) or kept.rules_out(number):
                heapq.heappop(heap)
            elif number > kept.latest:
                too_new.append(heapq.heappop(heap))
            else:
                found = number
        for entry in too_new:
            heapq.heappush(heap, entry)
        return found
