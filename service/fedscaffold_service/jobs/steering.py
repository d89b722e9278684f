"""What the coordinator asks of a job."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedscaffold.errors import ModelNotFound, WrongState
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.reading import check_model_exists
from fedscaffold_service.jobs.transactions import Operation
from fedscaffold_service.rules import ending, manual, membership, steering
from fedscaffold_service.rules.records import StoredRoundSummary
from fedscaffold_service.rules.state import Answer, JobState


async def configure(job: RunningJob, changes: Mapping[str, Any], request_id: str) -> None:
    await _once(job, request_id, lambda state, now: steering.configure(state, changes, now))


async def finish(job: RunningJob, request_id: str) -> None:
    await _once(job, request_id, ending.finish)


async def enroll(job: RunningJob, name: str, examples: int | None, request_id: str) -> None:
    limits = job.runtime.limits
    await _once(
        job, request_id, lambda state, now: membership.enroll(state, name, examples, limits, now)
    )


async def evict(job: RunningJob, name: str, request_id: str) -> None:
    why = "the coordinator evicted it"
    await _once(job, request_id, lambda state, _: membership.depart(state, name, "evicted", why))


async def set_token_hash(job: RunningJob, name: str, token_hash: str) -> None:
    limits = job.runtime.limits
    await job.transactions.run(
        lambda state, _: membership.set_token_hash(state, name, token_hash, limits)
    )


async def add_site(job: RunningJob, name: str, identity: str | None, request_id: str) -> None:
    limits = job.runtime.limits
    await _once(
        job, request_id, lambda state, _: membership.add_site(state, name, identity, limits)
    )


async def end_access(job: RunningJob, name: str, request_id: str) -> None:
    await _once(job, request_id, lambda state, _: membership.end_access(state, name))


async def record_metrics(
    job: RunningJob, model: int, metrics: dict[str, float], request_id: str
) -> None:
    def is_repeat(state: JobState, now: float) -> bool:
        check_model_exists(state, model)
        return request_id in state.record.answered

    def check_in_time(state: JobState, now: float) -> None:
        best = state.options.keep_best
        if best and best[0] in metrics and model not in state.models:
            raise ModelNotFound(
                f"the metrics of model {model} are recorded, but came too late for keep_best: job "
                f"{job.name!r} no longer keeps that model; configure keep_models above "
                f"{state.record.model - model}, the rounds by which your scores lag"
            )

    if await job.transactions.run(is_repeat):
        return
    await job.runtime.query(lambda: job.results.record_metrics(model, metrics, job.runtime.limits))
    await _once(job, request_id, check_in_time)


async def open_round(
    job: RunningJob, names: Sequence[str], config: Mapping[str, Any], request_id: str
) -> Answer:
    """Opens a manual round, and returns its number and attempt."""

    def attempt(state: JobState, now: float) -> Answer | None:
        if answer := state.record.answered.get(request_id):
            return answer
        if (opened := manual.open_round(state, names, config, now)) is None:
            job.check_no_trouble()
            return None
        state.remember(request_id, answer := (opened.number, opened.attempt))
        return answer

    return await job.transactions.eventually(attempt)


async def close_round(job: RunningJob, number: int, attempt: int) -> StoredRoundSummary:
    def has_ended(state: JobState, now: float) -> bool | None:
        if not manual.seal_round(state, number, attempt):
            return True
        job.check_no_trouble()
        return None

    await job.transactions.eventually(has_ended)
    ended = await _ended_attempt(job, number, attempt)
    if ended.discarded is not None:
        raise WrongState(f"round {number} was discarded: {ended.discarded}")
    return ended


async def abort_round(job: RunningJob, number: int, attempt: int) -> None:
    await job.transactions.run(lambda state, now: manual.abort_round(state, number, attempt, now))
    if (await _ended_attempt(job, number, attempt)).discarded is None:
        raise WrongState(f"round {number} has already closed")


async def _once(job: RunningJob, request_id: str, change: Operation[None]) -> None:
    await job.transactions.run(
        lambda state, now: state.once(request_id, lambda: change(state, now))
    )


async def _ended_attempt(job: RunningJob, number: int, attempt: int) -> StoredRoundSummary:
    ended = await job.runtime.query(lambda: job.results.attempt(number, attempt))
    if ended is None:
        raise WrongState(f"job {job.name!r} has not opened attempt {attempt} at round {number}")
    return ended
