"""A job's results so far, read as they come: as one stream, or into a compact `Timeline`."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedscaffold import Job, JobStatus, ModelEvaluation, RoundSummary
from fedscaffold._tooling import evaluations_from, history_after
from fedscaffold_service.report.metrics import Source, importance, overall_results, site_result
from fedscaffold_service.report.series import Series, SiteNumbers

MOST_METRICS = 12
# Sites evaluate a model during the next round, and a late one after that.
_UNSETTLED_MODELS = 2
# Reading old evaluations again may take one part in this many of the time.
_REST_PER_READ = 20
_READ_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Attempt:
    """An attempt at a round. To save memory, its counted sites are kept only as numbers."""

    summary: RoundSummary
    counted: NDArray[np.int32]
    bytes_moved: int


class Undone:
    """The rounds that the latest model does not descend from.

    A rollback to an undone model brings the rounds before it back.
    """

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        spans, ancestor = [], math.inf
        for each in (attempt.summary for attempt in reversed(attempts)):
            if each.rolled_back_to is not None and each.number <= ancestor:
                ancestor = each.rolled_back_to
                spans.append((each.rolled_back_to + 1, each.number - 1))
        self.spans = [(first, last) for first, last in reversed(spans) if first <= last]
        self.rounds = {n for first, last in self.spans for n in range(first, last + 1)}


@dataclass(slots=True)
class SiteCounts:
    asked: int = 0
    counted: int = 0
    bytes_down: int = 0
    bytes_up: int = 0
    seconds: float = 0.0
    """Summed over the rounds that counted it."""


class Timeline:
    """A job's results, for the `metrics` named or else the `MOST_METRICS` that matter most."""

    def __init__(self, job: Job, metrics: Collection[str] = ()) -> None:
        self._job, self._wanted = job, metrics
        self.status = job.status()
        self.site_numbers = SiteNumbers()
        self.attempts: list[Attempt] = []
        self.undone = Undone(self.attempts)
        self.counts: defaultdict[str, SiteCounts] = defaultdict(SiteCounts)
        self.training: dict[str, Series] = {}
        self.evaluation: dict[str, Series] = {}
        self.drift, self.epsilon = Series(self.site_numbers), Series(self.site_numbers)
        self.average: ModelEvaluation | None = None
        """The averaged model's evaluation, once a job with `averaging` has ended."""
        self.metric_names: set[str] = set()
        self.complete = False
        self.changes = 0
        """Grows whenever `update` finds anything new."""
        self._sequence = self._next_model = 0
        self._unsettled: list[ModelEvaluation] = []
        self._rested_at = 0.0

    @classmethod
    def whole(cls, job: Job, metrics: Collection[str] = ()) -> Self:
        timeline = cls(job, metrics)
        while not timeline.complete:
            timeline.update(seconds=4)
        return timeline

    @property
    def trained(self) -> dict[int, Attempt]:
        """The rounds that closed with updates, by number."""
        return {each.summary.number: each for each in self.attempts if len(each.counted)}

    def update(self, seconds: float) -> None:
        """Reads for about that long. If it is not `complete` then, the next call goes on."""
        status = self._job.status()
        self.changes += status != self.status
        self.status = status
        evaluated = self._read_evaluations(seconds / 2)
        average = evaluation_of_average(self._job, status)
        self.changes += average != self.average
        self.average = average
        attempts, caught_up = history_after(self._job, self._sequence, seconds / 2)
        for sequence, summary, *_ in attempts:
            self._add_attempt(summary)
            self._sequence = sequence
        if any(summary.rolled_back_to is not None for _, summary, *_ in attempts):
            self.undone = Undone(self.attempts)
        self.changes += bool(attempts) or self.complete != (evaluated and caught_up)
        self.complete = evaluated and caught_up

    def revisit_evaluations(self) -> None:
        """Has the next updates read them all, since a result can be filed under any old model."""
        if self.complete and time.monotonic() >= self._rested_at:
            self._next_model = 0

    def _read_evaluations(self, seconds: float) -> bool:
        started, unsettled = time.monotonic(), max(self.status.model - _UNSETTLED_MODELS, 0)
        found, finished = evaluations_from(self._job, self._next_model, seconds)
        next_model = unsettled if finished else min(found[-1].model + 1, unsettled)
        if not finished:  # the latest results matter most, and must not wait for the old ones
            found = [*evaluations_from(self._job, unsettled, math.inf)[0], *found]
        if found != self._unsettled:
            self.changes += 1
            for evaluation in found:
                self._add_evaluation(evaluation)
        self._unsettled = [each for each in found if each.model >= unsettled]
        self._next_model = next_model
        spent = time.monotonic() - started
        self._rested_at = max(self._rested_at, started) + _REST_PER_READ * spent
        return next_model == unsettled

    def _add_evaluation(self, evaluation: ModelEvaluation) -> None:
        overall: defaultdict[str, dict[Source, float]] = defaultdict(dict)
        coverage: defaultdict[str, dict[Source, tuple[int, int]]] = defaultdict(dict)
        for metric, source, value, sites, rows in overall_results(evaluation):
            overall[metric][source], coverage[metric][source] = value, (sites, rows)
        for metric in self._kept(overall, self.evaluation):
            scores = {name: site_result(each, metric) for name, each in evaluation.members.items()}
            self.evaluation[metric].set(evaluation.model, overall[metric], scores)
            self.evaluation[metric].coverage[evaluation.model] = coverage[metric]

    def _add_attempt(self, summary: RoundSummary) -> None:
        parts, closed = summary.participants.values(), summary.discarded is None
        absences = {}
        for part in parts:
            counts = self.counts[part.name]
            counts.bytes_down += part.bytes_down
            counts.bytes_up += part.bytes_up
            counts.asked += closed
            if part.outcome == "counted":
                counts.counted += 1
                counts.seconds += part.seconds or 0
            elif closed or part.outcome != "dropped":  # a discarded attempt drops every update
                absences[part.name] = part
        counted = self.site_numbers.of(summary.counted)
        moved = summary.bytes_down + summary.bytes_up
        self.attempts.append(Attempt(replace(summary, participants=absences), counted, moved))
        spent = {part.name: part.privacy.epsilon for part in parts if part.privacy}
        self.epsilon.set(summary.number, {}, spent)
        if closed:
            self.drift.set(summary.number, {}, {part.name: part.drift for part in parts})
            for metric in self._kept(summary.metrics, self.training):
                sites = {part.name: part.metrics.get(metric) for part in parts}
                mean = {Source.MEAN: summary.metrics[metric]}
                self.training[metric].set(summary.number, mean, sites)

    def _kept(self, metrics: Collection[str], kept: dict[str, Series]) -> Iterable[str]:
        self.metric_names.update(metrics)
        if self._wanted or len(kept) < MOST_METRICS:
            new = (each for each in self._wanted or metrics if each in metrics and each not in kept)
            ranked = sorted(new, key=lambda each: importance(each, self.status.options.keep_best))
            for metric in ranked if self._wanted else ranked[: MOST_METRICS - len(kept)]:
                kept[metric] = Series(self.site_numbers)
        return [metric for metric in kept if metric in metrics]


def results_of(job: Job) -> Iterator[RoundSummary | ModelEvaluation]:
    """Each round and evaluation, from the start until the job finishes. Raises JobFailed.

    Sites evaluate a model during the next round, so its evaluation comes when that has closed.
    """
    ready: deque[ModelEvaluation] = deque()
    unread: float = 0
    for summary in chain(job.watch(), [None]):
        model = summary.number if summary else math.inf
        while unread < model:  # reads ahead, since a job's past would take a call for each round
            settled = max(job.status().model, model)
            found, finished = evaluations_from(job, int(unread), _READ_SECONDS)
            ready += (each for each in found if each.model < settled)
            unread = settled if finished else min(found[-1].model + 1, settled)
        while ready and ready[0].model < model:
            yield ready.popleft()
        if summary:
            yield summary


def evaluation_of_average(job: Job, status: JobStatus) -> ModelEvaluation | None:
    """The average's evaluation from the end of a job, unless the job has since gone on."""
    found = job.evaluations(average=True) if status.options.averaging else []
    return found[-1] if found and found[-1].model == status.model else None
