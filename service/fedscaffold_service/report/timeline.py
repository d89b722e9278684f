"""A job's results so far, read as they come: as one stream, or into a compact `Timeline`."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedscaffold import Job, JobFailed, ModelEvaluation, RoundSummary
from fedscaffold._tooling import Entry, evaluated_models, evaluations_from, history_after
from fedscaffold_service.report.metrics import (
    Meaning,
    Result,
    Source,
    importance,
    meaning_of,
    overall_results,
    site_results,
)
from fedscaffold_service.report.series import Series, SiteNumbers

MOST_METRICS = 12
RECENT_MODELS = 6
_DETAILED_ROUNDS, _FEWEST_SAMPLED, _MOST_SAMPLED_RESULTS = 20, 100, 30_000
_RESULTS_PER_READ = 4000
_READ_SECONDS = 1.0

Depth = Literal["recent", "sampled", "whole"]
"""The sites' results to read: the last few, enough of a large job's for a chart, or all."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """An attempt at a round. To save memory, its summary has only the sites that did not count."""

    summary: RoundSummary
    counted: int
    counted_sites: NDArray[np.int32]
    """Their numbers, if this round's were read."""
    bytes_moved: int

    @property
    def members(self) -> int:
        return self.summary.member_count or self.counted + len(self.summary.participants)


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
    missed: Counter[str] = field(default_factory=Counter)
    """The attempts that lacked it, by cause."""
    counted: int = 0
    """Of the rounds whose sites were read. The rest are sums over these."""
    bytes_down: int = 0
    bytes_up: int = 0
    seconds: float = 0.0


class Timeline:
    """A job's results, for the `metrics` named or else the `MOST_METRICS` that matter most."""

    def __init__(self, job: Job, depth: Depth = "sampled", metrics: Collection[str] = ()) -> None:
        self.job, self._wanted = job, metrics
        self._serial, models = evaluated_models(job, None)
        self.status = status = job.status()
        self._sequence, self._detail_from = 0, max(status.model - _DETAILED_ROUNDS, 0)
        self.every = 1
        """Of the older rounds, the sites' own results are read for one in this many."""
        if depth == "recent":
            models = models[-RECENT_MODELS:]
            self._sequence = max(min([*models, status.model - RECENT_MODELS]) - 1, 0)
            self.every = self._detail_from = status.model + 1
        elif depth == "sampled":
            self.every = self._stride(status.model)
            models = [*models[:: self._stride(len(models))], *models[-_DETAILED_ROUNDS:]]
        self._unread = set(models)
        self.site_numbers = SiteNumbers()
        self.attempts: list[Attempt] = []
        self.undone = Undone(self.attempts)
        self.counts: defaultdict[str, SiteCounts] = defaultdict(SiteCounts)
        self.training: dict[str, Series] = {}
        self.evaluation: dict[str, Series] = {}
        self.drift, self.epsilon, self.test_rows = (Series(self.site_numbers) for _ in range(3))
        self.evaluators: dict[int, int] = {}
        """How many sites have tested each model that has been read."""
        self.average: ModelEvaluation | None = None
        """The averaged model's evaluation, once a job with `averaging` has ended."""
        self.metric_names: set[str] = set()
        self.complete = False
        self.changes = 0
        """Grows whenever `update` finds anything new."""

    @classmethod
    def read(cls, job: Job, depth: Depth = "sampled", metrics: Collection[str] = ()) -> Self:
        timeline = cls(job, depth, metrics)
        while not timeline.complete:
            timeline.update(seconds=math.inf)
        return timeline

    def update(self, seconds: float) -> None:
        """Reads for about that long. If it is not `complete` then, the next call goes on."""
        before = self.status, self.average, self.complete, self._sequence, self._serial
        self.status = self.job.status()
        averages = self.job.evaluations(average=True) if self.status.options.averaging else []
        self.average = next((each for each in averages if each.model == self.status.model), None)
        self._read_evaluations(time.monotonic() + seconds / 2)
        detail = {"detail_every": self.every, "detail_from": self._detail_from}
        entries, caught_up = history_after(self.job, self._sequence, min(seconds / 2, 4), **detail)
        for entry in entries:
            self._add_attempt(entry)
            self._sequence = entry.sequence
        if any(entry.summary.rolled_back_to is not None for entry in entries):
            self.undone = Undone(self.attempts)
        self.complete = caught_up and not self._unread
        after = self.status, self.average, self.complete, self._sequence, self._serial
        self.changes += before != after

    @property
    def trained(self) -> dict[int, Attempt]:
        """The rounds that closed with updates, by number."""
        return {each.summary.number: each for each in self.attempts if each.counted}

    @property
    def unsettled(self) -> set[int]:
        """The latest model, while fewer sites have tested it than the one before."""
        tested, model = self.evaluators, self.status.model
        before = max((each for each, sites in tested.items() if sites and each < model), default=-1)
        is_open = self.status.state not in ("finished", "failed")
        return {model} if is_open and tested.get(model, 0) < tested.get(before, 0) else set()

    def meanings(self, metrics: Iterable[str]) -> dict[str, Meaning]:
        """The meaning of each metric, the most important first."""
        keep_best = self.status.options.keep_best
        ranked = sorted(metrics, key=lambda metric: importance(metric, keep_best))
        return {metric: meaning_of(metric, keep_best) for metric in ranked}

    def results(self, series: Series, *, undone: bool = False) -> dict[Source, list[Result]]:
        """Each source's results, oldest first, less any that sites are still adding to."""
        unsettled = self.unsettled if series in self.evaluation.values() else ()
        found: dict[Source, list[Result]] = {source: [] for source in Source}
        for model in sorted(series.overall.keys() - (set() if undone else self.undone.rounds)):
            for each in series.overall[model]:
                if not (each.sites and model in unsettled):
                    found[each.source].append(each)
        return {source: results for source, results in found.items() if results}

    def latest(self, metric: str) -> list[Result]:
        """The last test result from each source."""
        series = self.evaluation.get(metric)
        return [results[-1] for results in self.results(series).values()] if series else []

    def best(self) -> Result | None:
        """The result by which `keep_best` chose its model."""
        if self.status.best_model is None or self.status.options.keep_best is None:
            return None
        name, model = self.status.options.keep_best[0], self.status.best_model
        found = (r for s in self.evaluation.values() for r in s.overall.get(model, ()))
        return next((each for each in found if each.name == name), None)

    def _stride(self, rounds: int) -> int:
        results = rounds * self.status.member_count * self.status.options.fraction
        return max(min(math.ceil(results / _MOST_SAMPLED_RESULTS), rounds // _FEWEST_SAMPLED), 1)

    def _read_evaluations(self, deadline: float) -> None:
        """Reads the latest first, since they matter most."""
        self._serial, changed = evaluated_models(self.job, self._serial)
        self._unread.update(changed)
        if (best := self.status.best_model) is not None and best not in self.evaluators:
            self._unread.add(best)
        count = _RESULTS_PER_READ // (self.status.member_count + 1) + 1
        while models := sorted(self._unread)[-count:]:
            for evaluation in reversed(evaluations_from(self.job, only=models)[0]):
                self._add_evaluation(evaluation)
                self.changes += 1
            self._unread.difference_update(models)
            if time.monotonic() >= deadline:
                break

    def _add_evaluation(self, evaluation: ModelEvaluation) -> None:
        model, sites = evaluation.model, evaluation.members.items()
        overall, scores = defaultdict(list), site_results(evaluation)
        for result in overall_results(evaluation):
            overall[result.metric].append(result)
        for metric in self._kept(overall, self.evaluation):
            self.evaluation[metric].set(model, overall[metric], scores.get(metric, {}))
        self.test_rows.set(model, [], {name: each.examples for name, each in sites})
        self.evaluators[model] = len(sites)

    def _add_attempt(self, entry: Entry) -> None:
        summary, number = entry.summary, entry.summary.number
        parts, closed = summary.participants.values(), summary.discarded is None
        for part in parts:
            counts = self.counts[part.name]
            if part.outcome == "counted":
                counts.counted += 1
                counts.bytes_down += part.bytes_down
                counts.bytes_up += part.bytes_up
                counts.seconds += part.seconds or 0
            elif closed or part.outcome != "dropped":  # a discarded attempt drops every update
                counts.missed[part.outcome] += 1
        unavailable = summary.unavailable
        for name, why in unavailable.items() if closed else ():
            self.counts[name].missed[why] += 1
        if self.attempts and self.attempts[-1].summary.unavailable == unavailable:
            unavailable = self.attempts[-1].summary.unavailable  # one copy for many rounds
        others = {part.name: part for part in parts if part.outcome != "counted"}
        sites = self.site_numbers.of(summary.counted)
        counted = len(sites) + entry.omitted
        moved = summary.bytes_down + summary.bytes_up + entry.omitted_bytes
        brief = replace(summary, participants=others, unavailable=unavailable)
        self.attempts.append(Attempt(brief, counted, sites, moved))
        spent = {part.name: part.privacy.epsilon for part in parts if part.privacy}
        self.epsilon.set(number, [], spent)
        if closed:
            self.drift.set(number, [], {part.name: part.drift for part in parts})
            for metric in self._kept(summary.metrics, self.training):
                values = {part.name: part.metrics.get(metric) for part in parts}
                givers = entry.omitted or sum(
                    metric in p.metrics for p in parts if p.name not in others
                )
                mean = Result(metric, Source.MEAN, summary.metrics[metric], number, givers, 0)
                self.training[metric].set(number, [mean], values)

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

    def evaluations_before(model: float) -> Iterator[ModelEvaluation]:
        nonlocal unread
        while unread < model:  # reads ahead, since a job's past would take a call for each round
            settled = max(job.status().model, model)
            found, finished = evaluations_from(job, int(unread), _READ_SECONDS)
            ready.extend(each for each in found if each.model < settled)
            unread = settled if finished else min(found[-1].model + 1, settled)
        while ready and ready[0].model < model:
            yield ready.popleft()

    try:
        for summary in job.watch():
            yield from evaluations_before(summary.number)
            yield summary
    except JobFailed:
        yield from evaluations_before(math.inf)  # the last may show why
        raise
    yield from evaluations_before(math.inf)
