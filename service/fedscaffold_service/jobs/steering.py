"""What the coordinator asks of a job, or of all jobs when it gives or ends a site's identity."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from fedscaffold.errors import JobNotFound, ModelNotFound, WrongState
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.reading import check_model_exists
from fedscaffold_service.jobs.registry import Registry
from fedscaffold_service.rules import manual, membership
from fedscaffold_service.rules.records import Identity, StoredRoundSummary
from fedscaffold_service.rules.state import Answer, JobState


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
    await job.transactions.once(request_id, check_in_time)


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


async def _ended_attempt(job: RunningJob, number: int, attempt: int) -> StoredRoundSummary:
    ended = await job.runtime.query(lambda: job.results.attempt(number, attempt))
    if ended is None:
        raise WrongState(f"job {job.name!r} has not opened attempt {attempt} at round {number}")
    return ended


async def issue_identity(registry: Registry, name: str, token_hash: str) -> None:
    runtime = registry.runtime
    identities, now = runtime.store.identities, runtime.clock()
    await _tell_jobs(registry, await runtime.query(lambda: identities.issue(name, token_hash, now)))


async def revoke_identity(registry: Registry, name: str) -> None:
    runtime = registry.runtime
    await _tell_jobs(registry, await runtime.query(lambda: runtime.store.identities.revoke(name)))


async def identities_with_jobs(registry: Registry) -> list[tuple[Identity, list[str]]]:
    """Each identity, and the names of the jobs that admit it."""
    known = await registry.runtime.query(registry.runtime.store.identities.all)

    def admitted(state: JobState, now: float) -> list[str]:
        return [name for name, identity in known.items() if membership.admits(state, identity)]

    jobs = defaultdict(list)
    for job in await registry.all():
        with suppress(JobNotFound):
            for name in await job.transactions.run(admitted):
                jobs[name].append(job.name)
    return [(identity, jobs[name]) for name, identity in known.items()]


async def _tell_jobs(registry: Registry, identity: Identity) -> None:
    """Stops the old token's calls that are under way. The store already refuses its new ones."""

    async def tell(job: RunningJob) -> None:
        with suppress(JobNotFound):
            await job.transactions.run(
                lambda state, _: membership.end_identity_token(state, identity)
            )

    if identity.ended_hash is not None:
        await asyncio.gather(*map(tell, await registry.all()))
