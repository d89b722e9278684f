"""Creates, finds and deletes a service's jobs."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.manifest import Manifest, summarised
from fedscaffold._contract.options import (
    FIXED_OPTIONS,
    JobOptions,
    check_needs_no_model,
    with_masks_chosen,
)
from fedscaffold.errors import FedScaffoldError, InvalidOption, JobExists, JobNotFound
from fedscaffold_service.algorithms.algorithm import algorithm_of
from fedscaffold_service.jobs import journal
from fedscaffold_service.jobs.job import RunningJob
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.tasks import uncancellable
from fedscaffold_service.jobs.transfers import Source, Transfers
from fedscaffold_service.rules.records import JobRecord, KeptModel, Member
from fedscaffold_service.rules.state import Event, JobState, option_fields
from fedscaffold_service.store.interface import StoredJob
from fedscaffold_service.tensors.initial_model import InitialBlobs, InitialModel
from fedscaffold_service.tensors.layout import Layout


@dataclass(frozen=True)
class NewJob:
    name: str
    manifest: Manifest
    options: JobOptions
    with_variates: bool
    exist_ok: bool
    request_id: str
    members: tuple[Member, ...] = ()
    """None of them is enrolled."""
    has_credentials: bool = False
    """Whether the service has, which decides `secure_aggregation` unless that is given."""


class Registry:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._jobs: dict[str, RunningJob] = {}
        self._transfers = Transfers(runtime)
        self._adding = asyncio.Lock()
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()
        runtime.store.follow(self._changed_elsewhere)

    async def all(self) -> list[RunningJob]:
        """Every job, by name. A job runs from the first time that it is listed or found."""
        names = await self.runtime.query(self.runtime.store.job_names)
        return [job for name in names if (job := await self._find(name)) is not None]

    async def find(self, name: str, instance: str = "") -> RunningJob:
        job = await self._find(name, instance)
        if job is None:
            raise JobNotFound(f"there is no job {quoted(name)}")
        if instance and instance != job.instance:
            raise JobNotFound(f"job {name!r} was deleted, and another has its name")
        return job

    async def create(self, new: NewJob, source: Source) -> RunningJob:
        runtime = self.runtime
        if new.with_variates and not algorithm_of(new.options).keeps_variates:
            raise InvalidOption("initial_variates are given, and algorithm='fedavg' keeps none")
        if not new.manifest.tensors:
            check_needs_no_model(new.options)
        if (job := await self.same_job(new)) is not None:
            return job
        runtime.capacity.check_memory("job")
        count = len(await runtime.query(runtime.store.job_names))
        runtime.limits.check("max_jobs", count + 1, "the number of jobs")
        runtime.limits.check("max_members", len(new.members), "the number of members")
        layout = await runtime.query(lambda: Layout(new.manifest))
        with runtime.store.keeper.lease() as lease:
            is_rounded = new.options.download_compression is not None
            upload = InitialModel(layout, new.with_variates, is_rounded, lease)
            blobs = await self._transfers.receive(upload, source)
            return await uncancellable(asyncio.create_task(self._add(new, blobs)))

    async def delete(self, job: RunningJob) -> None:
        def delete(state: JobState, now: float) -> None:
            state.deleted = True
            state.note("deleted", "deleted")

        await job.transactions.run(delete)
        await self._find(job.name)

    def stop_waiting(self) -> None:
        """Ends the calls that only wait, so that their sites try again later or elsewhere."""
        self.runtime.stopping.set()
        for job in self._jobs.values():
            job.transactions.waiters.wake_everyone()

    async def close(self) -> None:
        self.stop_waiting()
        await asyncio.gather(*self._starting.values())
        await asyncio.gather(*(job.close() for job in self._jobs.values()))

    def _changed_elsewhere(self, name: str) -> None:
        """Runs a job that another replica changed, so as to take over its timeouts and closes."""

        async def start() -> None:
            with suppress(FedScaffoldError):  # its next change or call tries again
                await self._find(name)
            del self._starting[name]

        def look() -> None:
            if self.runtime.stopping.is_set():
                return
            if (job := self._running(name)) is not None:
                job.transactions.run_rules()
            elif name not in self._starting:
                self._starting[name] = asyncio.create_task(start())

        self._loop.call_soon_threadsafe(look)

    async def _find(self, name: str, instance: str = "") -> RunningJob | None:
        if (job := self._running(name)) and job.instance != instance and not job.rows.is_current:
            # Another replica may just have deleted it, and given its name to a new job.
            with suppress(JobNotFound):
                await job.transactions.run(lambda state, now: None)
        if (job := self._running(name)) is not None:
            return job

        def load() -> tuple[StoredJob, Layout] | None:
            stored = self.runtime.store.open_job(name)
            return None if stored is None else (stored, Layout(stored.manifest))

        loaded = await self.runtime.query(load)
        if loaded is not None and self._running(name) is None:
            self._jobs[name] = RunningJob(*loaded, self.runtime)
        return self._running(name)

    def _running(self, name: str) -> RunningJob | None:
        if name in self._jobs and self._jobs[name].transactions.deleted:
            del self._jobs[name]
        return self._jobs.get(name)

    async def same_job(self, new: NewJob) -> RunningJob | None:
        """The job of that name, if `new` may stand for it."""
        job = await self._find(new.name)
        if job is None:
            return None
        record, options = await job.transactions.run(lambda state, _: (state.record, state.options))
        if new.request_id and new.request_id == record.request_id:
            return job
        if not new.exist_ok:
            raise JobExists(f"a job named {new.name!r} exists already")
        problems = new.manifest.differences_from(job.layout.manifest) + [
            f"{name} is {getattr(new.options, name)!r}, not {getattr(options, name)!r}"
            for name in FIXED_OPTIONS
            if getattr(new.options, name) != getattr(options, name)
            and (name, getattr(new.options, name)) != ("secure_aggregation", None)
        ]
        if problems:
            raise JobExists(f"job {new.name!r} exists, and this differs: {summarised(problems)}")
        return job

    async def _add(self, new: NewJob, blobs: InitialBlobs) -> RunningJob:
        runtime = self.runtime
        record = JobRecord(
            name=new.name,
            instance=uuid.uuid4().hex,
            request_id=new.request_id,
            created_at=runtime.clock(),
            frozen=blobs.frozen,
            initial_variates=blobs.variates,
            **option_fields(with_masks_chosen(new.options, new.has_credentials)),
        )
        state = JobState(record)
        state.models.put(0, KeptModel(0, blobs.model))
        for member in new.members:
            state.members.put(member.name, member)
        async with self._adding:
            if (job := await self.same_job(new)) is not None:
                return job
            try:
                await runtime.query(
                    lambda: runtime.store.add_job(state, new.manifest, runtime.limits)
                )
            except JobExists:  # another replica was quicker
                if (job := await self.same_job(new)) is not None:
                    return job
                raise
        journal.log_events(new.name, [Event("created", "created")])
        return await self.find(new.name)
