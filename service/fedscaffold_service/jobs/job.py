"""One running job, and the closing of its rounds."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from fedscaffold._contract.sums import Shapes
from fedscaffold.errors import (
    CorruptData,
    FedScaffoldError,
    JobFailed,
    JobNotFound,
    ServiceUnavailable,
    StorageError,
)
from fedscaffold_service.algorithms.arrays import MODEL
from fedscaffold_service.jobs import journal
from fedscaffold_service.jobs.best_model import BestModel
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.tasks import in_thread
from fedscaffold_service.jobs.transactions import Transactions
from fedscaffold_service.jobs.transfers import Transfers
from fedscaffold_service.rules import closing, ending, presence, totals
from fedscaffold_service.rules.ending import Publishing
from fedscaffold_service.rules.ranking import KeptModels
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.blobs import CorruptBlob
from fedscaffold_service.store.interface import StoredJob
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Downloads
from fedscaffold_service.tensors.layout import Layout
from fedscaffold_service.tensors.reduction import Reduction, largest_change
from fedscaffold_service.tensors.sums import add_up

_FIRST_RETRY, _LONGEST_RETRY = 0.25, 10.0


class RunningJob:
    def __init__(self, stored: StoredJob, layout: Layout, runtime: Runtime) -> None:
        self.name, self.instance = stored.name, stored.instance
        self.rows, self.results = stored.rows, stored.results
        self.best = BestModel(stored.results, runtime)
        self.layout = layout
        self.runtime = runtime
        self.downloads = Downloads(runtime.stored, layout)
        self.transactions = Transactions(stored, runtime, self._reduce_soon)
        self.transfers = Transfers(runtime, self.transactions.pauses.waiting_for_store)
        self.trouble: FedScaffoldError | None = None
        """Why the last reduction failed, until the next one starts."""
        self.failed_transfers: dict[str, str] = {}
        """By member, how the store let its last transfer down."""
        self._reducing: asyncio.Task[None] | None = None
        self._reduce_again = False
        self._may_await_totals = True
        self.transactions.run_rules()

    def lease(self) -> Lease:
        return self.runtime.store.keeper.lease()

    def check_no_trouble(self) -> None:
        """Raises the last reduction's error, for an operation that is about to wait for one."""
        if (trouble := self.trouble) is not None:
            raise type(trouble)(str(trouble))

    async def transfer_failed(self, member: str, error: CorruptData | StorageError) -> None:
        """Fails the job on corruption. Other faults may pass, and make nobody late meanwhile."""

        def note(state: JobState, now: float) -> None:
            if isinstance(error, CorruptData):
                blob = error.blob if isinstance(error, CorruptBlob) else ""
                ending.fail_in_transfer(state, member, blob, str(error))
            else:
                presence.renew_round_timeout(state, [member], now)

        if isinstance(error, StorageError):
            self.failed_transfers[member] = str(error)
        with suppress(FedScaffoldError):
            await self.transactions.run(note)

    async def publish(self, due: Publishing | None) -> None:
        if due is not None:
            await self.runtime.query(
                lambda: self.results.publish_totals(due.before_model, due.least_members)
            )

    async def close(self) -> None:
        if (reducing := self._reducing) is not None:
            reducing.cancel()
            await asyncio.wait([reducing])
        await self.transactions.close()

    def _reduce_soon(self) -> None:
        self._reduce_again = True
        if self._reducing is None and not self.runtime.stopping.is_set():
            self._reducing = asyncio.create_task(self._reduce_while_due())

    async def _reduce_while_due(self) -> None:
        pause = _FIRST_RETRY
        try:
            while self._reduce_again and not self.runtime.stopping.is_set():
                is_retry = isinstance(self.trouble, StorageError)
                self._reduce_again, self.trouble = False, None
                try:
                    async with self.runtime.turn_to_close(self.instance):
                        if self._may_await_totals:
                            await self._fix_totals(is_retry=is_retry)
                        await self._reduce(is_retry=is_retry)
                except JobNotFound:
                    return
                except Exception as error:
                    await self._report(error)
                    if not isinstance(error, CorruptData):
                        await asyncio.sleep(pause)
                        self._reduce_again, pause = True, min(2 * pause, _LONGEST_RETRY)
        finally:
            self._reducing = None

    async def _fix_totals(self, *, is_retry: bool) -> None:
        runtime = self.runtime
        with self.lease() as lease:

            def start(state: JobState, now: float) -> tuple[totals.Addends | None, Shapes]:
                self._may_await_totals = totals.are_awaited(state)
                if addends := totals.plan(state):
                    lease.add(sums.values for sums in addends.values())
                    if is_retry:
                        state.rewrite()  # a failed commit keeps its blobs, so do not pile up more
                return addends, state.options.sums

            addends, shapes = await self.transactions.run(start)
            if addends is None:
                return
            total = await in_thread(
                runtime.closing_threads, lambda: add_up(runtime.stored, shapes, addends, lease)
            )
            await self.transactions.run(lambda state, _: totals.commit(state, addends, total))

    async def _reduce(self, *, is_retry: bool) -> None:
        runtime = self.runtime
        with self.lease() as lease:

            def start(state: JobState, now: float) -> tuple[closing.Plan | None, KeptModels, bool]:
                plan = closing.plan(state)
                lease.add(plan.blobs if plan else ())
                if plan and is_retry:
                    state.rewrite()  # a failed commit keeps its blobs, so do not pile up more
                return plan, KeptModels(state), state.options.tolerance is not None

            plan, kept_models, has_tolerance = await self.transactions.run(start)
            if plan is None:
                return
            try:
                reduced = await in_thread(runtime.closing_threads, lambda: self._run(plan, lease))
            except JobFailed as overflow:
                why = str(overflow)
                await self.transactions.run(lambda state, now: closing.fail(state, plan, why, now))
                return
            if (model := reduced.blobs.get(MODEL.name)) and has_tolerance:
                change = await in_thread(
                    runtime.closing_threads,
                    lambda: largest_change(runtime.stored, self.layout, plan.model, model),
                )
                reduced = replace(reduced, largest_change=change)
            await self.publish(kept_models.publishing)
            best = await self.best.of(kept_models)
            await self.transactions.run(
                lambda state, now: closing.commit(state, plan, reduced, best, now)
            )

    def _run(self, plan: closing.Plan, lease: Lease) -> closing.Reduced:
        runtime = self.runtime
        reduction = Reduction(runtime.stored, self.layout, plan)
        return reduction.with_digests(runtime.reducer(reduction, lease, runtime.stopping))

    async def _report(self, error: Exception) -> None:
        if self.runtime.stopping.is_set():
            return
        journal.log_trouble(self.name, error)
        if not isinstance(error, FedScaffoldError):
            error = ServiceUnavailable(f"the reduction failed: {error!r}")
        if isinstance(error, CorruptData):
            with suppress(FedScaffoldError):
                if not await self._fail(str(error)):
                    return
        self.trouble = error
        self.transactions.waiters.wake([""])

    async def _fail(self, why: str) -> bool:
        """Stops a job that is still training. Returns whether a reduction is due even so."""

        def stop(state: JobState, now: float) -> bool:
            if state.record.phase in ("waiting", "running"):
                ending.fail(state, why)
            return closing.is_due(state)

        return await self.transactions.run(stop)
