"""Reading a job: its status, models, variates and history."""

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from fedscaffold._contract.checks import ranges
from fedscaffold._contract.options import JobOptions
from fedscaffold._contract.records import ModelChoice
from fedscaffold.errors import ModelNotFound, StorageError, WrongState
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.transactions import Operation
from fedscaffold_service.rules import membership
from fedscaffold_service.rules.ending import Publishing
from fedscaffold_service.rules.metrics import ModelResults
from fedscaffold_service.rules.ranking import KeptModels
from fedscaffold_service.rules.records import Blob, JobRecord, Member, StoredRoundSummary
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.rules.waiting import Waiting, waiting_for
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Download

_MODELS_PER_QUERY = 64


@dataclass(frozen=True)
class Status:
    record: JobRecord
    options: JobOptions
    waiting: Waiting
    present: int
    absent: int
    seats: int
    submitted: int
    kept: KeptModels
    member_count: int
    lost_rounds: int
    best_model: int | None = None


async def status(job: RunningJob) -> Status:
    def read(state: JobState, now: float) -> Status:
        waiting = waiting_for(state, now)
        troubles = (job.trouble, *map(job.failed_transfers.get, waiting.members))
        if (trouble := next(filter(None, troubles), None)) and state.record.phase != "failed":
            problems = (str(trouble), *waiting.problems)
            waiting = replace(waiting, detail=f"{waiting.detail}: {trouble}", problems=problems)
        present, absent = (len(state.members.group(group)) for group in ("present", "absent"))
        seats, submitted = len(state.seats), len(state.seats.group("submitted"))
        return Status(
            state.record,
            state.options,
            waiting,
            present,
            absent,
            seats,
            submitted,
            KeptModels(state),
            len(state.members),
            state.models[state.record.model].lost_rounds,
        )

    found = await job.transactions.run(read)
    with suppress(StorageError):  # a full disk must not hide the status
        await job.sums.publish(found.kept.publishing)
    return replace(found, best_model=await job.best.of(found.kept))


async def members(job: RunningJob) -> tuple[int, list[Member]]:
    """The latest model's number, and the members by name."""
    return await job.transactions.run(
        lambda state, _: (state.record.model, [state.members[n] for n in sorted(state.members)])
    )


async def model(
    job: RunningJob,
    choice: ModelChoice,
    lease: Lease,
    admit: Operation[None],
    held_digests: set[bytes],
) -> tuple[int, Download]:
    number, weights, frozen = await leased_model(job, choice, lease, admit)
    return number, job.downloads.model(weights, frozen, held_digests)


async def leased_model(
    job: RunningJob, choice: ModelChoice, lease: Lease, admit: Operation[None] = lambda *_: None
) -> tuple[int, Blob | None, Blob | None]:
    """A model's number, and the blobs of its weights and its frozen tensors, which it leases."""
    wanted = await _best(job, admit) if choice == "best" else choice

    def find(state: JobState, now: float) -> tuple[int, Blob | None, Blob | None]:
        admit(state, now)
        number = wanted if isinstance(wanted, int) else state.record.model
        check_model_exists(state, number)
        if number not in state.models:
            raise ModelNotFound(
                f"job {job.name!r} no longer keeps model {number}; it keeps {ranges(state.models)}"
            )
        weights = state.models[number].weights
        if wanted == "average":
            check_averages(state)
            weights = state.average
        blobs = weights, state.record.frozen
        lease.add(blobs)
        return number, *blobs

    return await job.transactions.run(find)


async def variate(job: RunningJob, member: str | None, rounded: bool, lease: Lease) -> Download:
    def find(state: JobState, now: float) -> Download | None:
        record = state.record
        if member is not None:
            if state.options.secure_aggregation:
                raise WrongState(
                    f"job {job.name!r} has secure_aggregation, so each site keeps its own variate"
                )
            if state.options.fixed_members:  # a refit's is a sum over the rows of that site alone
                raise WrongState(
                    f"job {job.name!r} has fixed_members, so it shows only the mean of the variates"
                )
            c_i = membership.enrolled_member(state, member).variate or record.initial_variates
            lease.add([c_i])
            return job.downloads.member_variate(c_i)
        if record.round is None and record.variate_sum_is_stale:
            job.check_no_trouble()
            return None
        c = record.round.variate if record.round else membership.server_variate(state)
        lease.add(c.blobs)
        if not rounded:
            return job.downloads.server_variate(c)
        rounding = state.algorithm.rounding(record.round.number) if record.round else None
        return job.downloads.round_variate(c, rounding)

    return await job.transactions.eventually(find)


async def history(job: RunningJob, after: int) -> AsyncIterator[StoredRoundSummary]:
    while page := await job.runtime.query(partial(job.results.history_page, after)):
        for attempt in page:
            yield attempt
        after = page[-1].sequence


async def watch(job: RunningJob, after: int | None) -> AsyncIterator[StoredRoundSummary | Status]:
    """Each attempt after that sequence number, or none, and the status once the job has ended."""

    def news(state: JobState, now: float) -> JobRecord | None:
        record = state.record
        has_rounds = after is not None and record.sequence > after
        return record if has_rounds or record.phase in ("finished", "failed") else None

    while True:
        record = await job.transactions.eventually(news)
        if after is not None and record.sequence > after:
            async for attempt in history(job, after):
                yield attempt
                after = attempt.sequence
        elif (last := await status(job)).record.phase == record.phase:
            yield last
            return


async def evaluated_models(job: RunningJob, after: int | None) -> tuple[int, list[int]]:
    """The last serial, and the models with results, or with new ones since the serial `after`."""
    if after is not None:
        return await job.runtime.query(partial(job.results.since, after))
    serial = await job.runtime.query(job.results.last_serial)
    return serial, await job.runtime.query(job.results.evaluated_models)


async def evaluations(
    job: RunningJob, average: bool, from_model: int, only: Iterable[int] = ()
) -> AsyncIterator[tuple[ModelResults, dict[str, float]]]:
    """Each evaluated model's results, with their means."""
    weighted, due = await job.transactions.run(
        lambda state, _: (state.options.weighted_eval_losses, Publishing.of(state))
    )
    await job.sums.publish(due)
    every = partial(job.results.evaluated_models, from_model, average)
    models = sorted(set(only)) or await job.runtime.query(every)
    for start in range(0, len(models), _MODELS_PER_QUERY):
        page = partial(job.results.of_models, models[start : start + _MODELS_PER_QUERY], average)
        for results in await job.runtime.query(page):
            yield results, results.means(weighted)


def check_model_exists(state: JobState, number: int) -> None:
    record = state.record
    if number > record.model:
        raise ModelNotFound(
            f"job {record.name!r} has no model {number} yet; its latest is {record.model}"
        )


def check_averages(state: JobState) -> None:
    if state.options.averaging is None:
        raise ModelNotFound(
            f"job {state.record.name!r} has no average, since it was created without averaging"
        )


async def _best(job: RunningJob, admit: Operation[None]) -> int:
    def kept_models(state: JobState, now: float) -> KeptModels:
        admit(state, now)
        return KeptModels(state)

    kept = await job.transactions.run(kept_models)
    if kept.criterion is None:
        raise ModelNotFound(f"job {job.name!r} has no best model, since keep_best is not set")
    await job.sums.publish(kept.publishing)
    if (best := await job.best.of(kept)) is None:
        raise ModelNotFound(
            f"job {job.name!r} has no best model yet: no kept model has the metric "
            f"{kept.criterion.metric!r}"
        )
    return best
