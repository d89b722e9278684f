"""Rollback and fork. Each copies a kept model, and then commits in one transaction."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from fedscaffold._contract.checks import config_from_json
from fedscaffold._contract.options import with_masks_chosen, with_options
from fedscaffold._contract.records import ModelChoice
from fedscaffold._contract.wire import raw_bytes
from fedscaffold.errors import InvalidOption
from fedscaffold_service.algorithms.algorithm import algorithm_of
from fedscaffold_service.jobs import reading
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.registry import NewJob, Registry
from fedscaffold_service.jobs.tasks import in_thread
from fedscaffold_service.rules import membership, steering
from fedscaffold_service.rules.ranking import KeptModels
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.upload import Data


async def roll_back(
    job: RunningJob, choice: int | Literal["best"], request_id: str
) -> tuple[int | None, int]:
    """The number of the model that was copied, unless this is a repeat, and that of the copy."""
    answer, kept = await job.transactions.run(
        lambda state, _: (state.record.answered.get(request_id), KeptModels(state))
    )
    if answer:
        return None, answer[0]
    with job.lease() as lease:
        source, weights, _ = await reading.leased_model(job, choice, lease)
        copy = await in_thread(job.runtime.closing_threads, lambda: _copy(job, weights, lease))
        best = await job.best.of(kept.up_to(source))
        (number,) = await job.transactions.run(
            lambda state, now: state.once(
                request_id, lambda: (steering.roll_back(state, source, copy, best, now),)
            )
        )
    job.trouble = None  # it was about a close that is no longer due
    return source, number


async def plan_fork(
    job: RunningJob, name: str, changes: Mapping[str, Any], request_id: str
) -> NewJob:
    def plan(state: JobState, now: float) -> NewJob:
        own = replace(state.options, config=config_from_json(state.record.config_json))
        if changes.get("algorithm") == "fedavg":  # which keeps no variates
            own = replace(own, corrected=None)
        options = with_options(own, changes)
        options = with_masks_chosen(options, bool(own.secure_aggregation))
        manifest = job.layout.manifest.correcting(options.corrected)
        with_variates = bool(state.record.initial_variates) and algorithm_of(options).keeps_variates
        if with_variates and manifest.uncorrected != job.layout.manifest.uncorrected:
            raise InvalidOption(
                f"job {job.name!r} has initial_variates, which fit no other choice of corrected; "
                "create a new job instead"
            )
        members = membership.carried_over(state)
        return NewJob(name, manifest, options, with_variates, False, request_id, members)

    return await job.transactions.run(plan)


async def fork(
    registry: Registry, job: RunningJob, new: NewJob, choice: ModelChoice
) -> tuple[RunningJob, int | None]:
    """The new job, and the number of the model that it starts from unless this is a repeat.

    The model goes in as a caller's would, since other options may cut it into other blocks.
    """
    if (forked := await registry.same_job(new)) is not None:
        return forked, None
    with job.lease() as lease:

        def initial_variates(state: JobState, now: float) -> Blob | None:
            lease.add([state.record.initial_variates])
            return state.record.initial_variates

        number, weights, frozen = await reading.leased_model(job, choice, lease)
        download = job.downloads.model(weights, frozen)
        if new.with_variates:
            download += job.downloads.member_variate(await job.transactions.run(initial_variates))
        blocks = map(raw_bytes, download.arrays)

        async def next_block() -> Data | None:
            return await in_thread(job.runtime.transfer_threads, lambda: next(blocks, None))

        return await registry.create(new, next_block), number


def _copy(job: RunningJob, model: Blob | None, lease: Lease) -> Blob | None:
    """Copies a model's blob. Two records may not share one, since it goes when either does."""
    writer = lease.new_blob()
    for block in job.layout.blocks:
        if block.kind != "frozen":
            writer.append(job.runtime.stored.weights(model, block))
    return writer.commit()
