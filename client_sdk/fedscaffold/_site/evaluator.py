"""Runs a site's `evaluate` on a job's model, and again with the site's own statistics in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from fedscaffold._contract.checks import real_number
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.own_statistics import OWN_LOSS, PREFIX
from fedscaffold._contract.records import Evaluation
from fedscaffold._site.own_statistics import OwnStatistics

Evaluate = Callable[[Tensors], Evaluation | None]

_MOST_REPEATED_METRICS = 32  # the service limits the size of an evaluation's metrics

_running: ContextVar["Evaluator | None"] = ContextVar("evaluator", default=None)


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """One member, about to evaluate a model. Its fields are as in `Assignment`."""

    owner: str | None = None
    local: Sequence[str] = ()
    counted_rounds: int = 0
    statistics: OwnStatistics = field(default_factory=OwnStatistics)
    on_torch_load: Callable[[], None] = lambda: None

    @staticmethod
    def current() -> "Evaluator | None":
        """The one whose `evaluate` is running, for a `load` that this calls."""
        return _running.get()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def run(
        self, evaluate: Evaluate, weights: Tensors, *, average: bool, is_last: bool
    ) -> Evaluation | None:
        """The result for `weights`, with the scores of the own statistics among its metrics.

        With `is_last`, the last call of `evaluate` is for the model that the site ends with.
        """
        with self.running():
            shared = evaluate(weights)
            # Only now, since that call may have restored them after a restart.
            if not (differing := self.statistics.differing_from(weights)):
                return shared
            if shared is None:
                if is_last:
                    evaluate(self.statistics.for_site(weights, average=average))
                return None
            own = evaluate(weights | differing)
            if not (isinstance(shared, Evaluation) and isinstance(own, Evaluation)):
                return shared
            shared_loss, own_loss = (real_number(e.loss, "the loss") for e in (shared, own))
            shared_won = shared_loss < own_loss
            self.statistics.record_winner(average=average, shared_won=shared_won)
            if shared_won and is_last:
                evaluate(weights)
        repeated = own.metrics if len(own.metrics or {}) <= _MOST_REPEATED_METRICS else {}
        scores = {f"{PREFIX}{name}": value for name, value in (repeated or {}).items()}
        return replace(shared, metrics={**(shared.metrics or {}), **scores, OWN_LOSS: own_loss})
