"""One running job, which completes each sum that falls due and retries after a fault."""

import asyncio
from contextlib import suppress

from fedscaffold.errors import (
    CorruptData,
    FedScaffoldError,
    JobNotFound,
    ServiceUnavailable,
    StorageError,
)
from fedscaffold_service.aggregation import aggregation_of
from fedscaffold_service.jobs import journal
from fedscaffold_service.jobs.best_model import BestModel
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.summing import Summing
from fedscaffold_service.jobs.transactions import Transactions
from fedscaffold_service.jobs.transfers import Transfers
from fedscaffold_service.rules import ending, presence
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.blobs import CorruptBlob
from fedscaffold_service.store.interface import StoredJob
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.download import Downloads
from fedscaffold_service.tensors.layout import Layout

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
        self.sums = Summing(self.transactions, stored.results, self.best, layout, runtime)
        self.transfers = Transfers(runtime, self.transactions.pauses.waiting_for_store)
        self.trouble: FedScaffoldError | None = None
        """Why the last reduction failed, until the next one starts."""
        self.failed_transfers: dict[str, str] = {}
        """By member, how the store let its last transfer down."""
        self._reducing: asyncio.Task[None] | None = None
        self._reduce_again = False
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
                        await self.sums.complete_next(is_retry=is_retry)
                except JobNotFound:
                    return
                except Exception as error:
                    await self._report(error)
                    if not isinstance(error, CorruptData):
                        await asyncio.sleep(pause)
                        self._reduce_again, pause = True, min(2 * pause, _LONGEST_RETRY)
        finally:
            self._reducing = None

    async def _report(self, error: Exception) -> None:
        if self.runtime.stopping.is_set():
            return
        journal.log_trouble(self.name, error)
        if not isinstance(error, FedScaffoldError):
            error = ServiceUnavailable(f"the reduction failed: {error!r}")
        if isinstance(error, CorruptData):
            with suppress(FedScaffoldError):
                if not await self._fail(error):
                    return
        self.trouble = error
        self.transactions.waiters.wake([""])

    async def _fail(self, error: CorruptData) -> bool:
        """Stops a job that is still training. Returns whether a reduction is due even so."""

        def stop(state: JobState, now: float) -> bool:
            aggregation = aggregation_of(state.options)
            if isinstance(error, CorruptBlob) and aggregation.recover(state, error.blob, now):
                return False
            if state.record.phase in ("waiting", "running"):
                ending.fail(state, str(error))
            return aggregation.is_due(state)

        return await self.transactions.run(stop)
