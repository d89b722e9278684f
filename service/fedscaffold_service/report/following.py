"""A job's rounds and evaluations as one stream."""

import math
from collections import deque
from collections.abc import Iterator

from fedscaffold import Job, JobStatus, ModelEvaluation, RoundSummary
from fedscaffold._tooling import evaluations_from

_READ_SECONDS = 1.0


def results_of(job: Job) -> Iterator[RoundSummary | ModelEvaluation]:
    """Each round and evaluation, from the start until the job finishes. Raises JobFailed.

    Sites evaluate a model during the next round, so its evaluation comes when that has closed.
    """
    evaluations = _SettledEvaluations(job)
    for summary in job.watch():
        yield from evaluations.before(summary.number)
        yield summary
    yield from evaluations.before(math.inf)


def evaluation_of_average(job: Job, status: JobStatus) -> ModelEvaluation | None:
    """The average's evaluation from the end of a job, unless the job has since gone on."""
    found = job.evaluations(average=True) if status.options.averaging else []
    return found[-1] if found and found[-1].model == status.model else None


class _SettledEvaluations:
    """Reads ahead through a job's past, which would otherwise take a call for each round."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ready: deque[ModelEvaluation] = deque()
        self._unread: float = 0

    def before(self, model: float) -> Iterator[ModelEvaluation]:
        while True:
            while self._ready and self._ready[0].model < model:
                yield self._ready.popleft()
            if self._unread >= model:
                return
            settled = max(self._job.status().model, model)
            found, finished = evaluations_from(self._job, int(self._unread), _READ_SECONDS)
            self._ready += (each for each in found if each.model < settled)
            self._unread = settled if finished else min(found[-1].model + 1, settled)
