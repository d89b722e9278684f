"""Completes a job's sums over its members: a round's, those at enrollment, and evaluations'.

Each is planned, added up on a thread while the job goes on taking calls, and committed only if its
plan is still the same.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.scores import without_scores
from fedscaffold._contract.sums import SparseSum, as_specs
from fedscaffold._contract.wire import ChunkReader, raw_bytes
from fedscaffold.errors import JobFailed
from fedscaffold_service.aggregation import aggregation_of
from fedscaffold_service.aggregation.interface import Aggregation, Plan
from fedscaffold_service.algorithms.arrays import MODEL
from fedscaffold_service.jobs.best_model import BestModel
from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.jobs.tasks import in_thread
from fedscaffold_service.jobs.transactions import Operation, Transactions
from fedscaffold_service.rules import closing, totals
from fedscaffold_service.rules.ending import Publishing
from fedscaffold_service.rules.ranking import KeptModels
from fedscaffold_service.rules.records import Blob, StoredCoverage
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.store.results import PendingSums, Results
from fedscaffold_service.tensors.layout import Layout
from fedscaffold_service.tensors.reduction import Reduction, largest_change
from fedscaffold_service.tensors.sums import packed, unpacked

T = TypeVar("T")


@dataclass(frozen=True)
class _PlannedSum(Generic[T]):
    add_up: Callable[[], T]
    commit: Callable[[T], Awaitable[None]]


class Summing:
    def __init__(
        self,
        transactions: Transactions,
        results: Results,
        best: BestModel,
        layout: Layout,
        runtime: Runtime,
    ) -> None:
        self._transactions, self._results, self._best = transactions, results, best
        self._layout, self._runtime = layout, runtime
        self._publishing = asyncio.Lock()
        self._aggregation: Aggregation | None = None

    async def aggregation(self) -> Aggregation:
        """The job's aggregation, for use outside a transaction."""
        if self._aggregation is None:
            self._aggregation = await self._transactions.run(lambda s, _: aggregation_of(s.options))
        return self._aggregation

    async def complete_next(self, *, is_retry: bool) -> None:
        """Fixes the totals or closes the round, if either is due."""
        await self._complete(partial(self._plan_next, is_retry), self._runtime.closing_threads)

    async def publish(self, due: Publishing | None) -> None:
        """Adds up the evaluations' sums that are final. Readers wait for it, but for no close."""
        if due is not None:
            plan, threads = partial(self._plan_evaluation, due), self._runtime.database_threads
            async with self._publishing:
                while await self._complete(plan, threads):
                    pass

    async def _complete(
        self, plan: Callable[[Lease], Awaitable[_PlannedSum[Any] | None]], threads: Executor
    ) -> bool:
        """Plans one sum, adds it up and commits it. False if none was due."""
        with self._runtime.store.keeper.lease() as lease:
            if (planned := await plan(lease)) is None:
                return False
            await planned.commit(await in_thread(threads, planned.add_up))
            return True

    async def _plan_next(self, is_retry: bool, lease: Lease) -> _PlannedSum[Any] | None:
        def start(state: JobState, now: float) -> _PlannedSum[Any] | None:
            aggregation = aggregation_of(state.options)
            if (plan := aggregation.plan(state)) is None:
                return None
            lease.add(plan.blobs)
            if is_retry:
                state.rewrite()  # a failed commit keeps its blobs, so do not pile up more
            if isinstance(plan, totals.Plan):
                return self._enrollment(aggregation, plan, lease)
            if isinstance(plan, totals.EvaluationPlan):
                return self._offered_evaluation(aggregation, plan, state.options.min_sum_sites)
            return self._round(aggregation, plan, state, lease)

        return await self._transactions.run(start)

    async def _commit(self, plan: Plan, commit: Operation[None]) -> None:
        def if_unchanged(state: JobState, now: float) -> None:
            if aggregation_of(state.options).plan(state) == plan:
                commit(state, now)

        await self._transactions.run(if_unchanged)

    def _enrollment(
        self, aggregation: Aggregation, plan: totals.Plan, lease: Lease
    ) -> _PlannedSum[Blob | None]:
        def add_up() -> Blob | None:
            writer = lease.new_blob()
            for block in aggregation.add_up_sums(self._runtime.stored, plan):
                writer.append(block)
            return writer.commit()

        async def commit(total: Blob | None) -> None:
            await self._commit(plan, lambda state, _: totals.commit(state, plan, total))

        return _PlannedSum(add_up, commit)

    def _round(
        self, aggregation: Aggregation, plan: closing.Plan, state: JobState, lease: Lease
    ) -> _PlannedSum[closing.Reduced | JobFailed]:
        runtime, stored, layout = self._runtime, self._runtime.stored, self._layout
        kept_models, has_tolerance = KeptModels(state), state.options.tolerance is not None

        def add_up() -> closing.Reduced | JobFailed:
            reduction = Reduction(stored, layout, plan, aggregation.sum_round(stored, layout, plan))
            try:
                reduced = runtime.reducer(reduction, lease, runtime.stopping)
            except JobFailed as overflow:
                return overflow
            if (model := reduced.blobs.get(MODEL.name)) and has_tolerance:
                change = largest_change(stored, layout, plan.model, model)
                reduced = replace(reduced, largest_change=change)
            return reduction.with_digests(reduced)

        async def commit(result: closing.Reduced | JobFailed) -> None:
            if isinstance(result, JobFailed):
                await self._commit(plan, lambda s, now: closing.fail(s, str(result), now))
                return
            await self.publish(kept_models.publishing)
            best = await self._best.of(kept_models)
            await self._commit(plan, lambda s, now: closing.commit(s, plan, result, best, now))

        return _PlannedSum(add_up, commit)

    async def _plan_evaluation(self, due: Publishing, lease: Lease) -> _PlannedSum[Tensors] | None:
        results, query = self._results, self._runtime.query
        if (pending := await query(partial(results.pending_sums, due.before_model))) is None:
            return None
        examples = sum(each.examples for each in pending.given)

        def add_up() -> Tensors:
            if len(pending.given) < due.least_members:
                return {}
            with results.arrays_of(pending) as arrays:
                return unpacked(pending.given[0].shapes, arrays)

        async def commit(sums: Tensors) -> None:
            total = partial(_evaluation_total, pending.members, examples, sums, due.least_members)
            await query(lambda: results.publish(pending, total))

        return _PlannedSum(add_up, commit)

    def _offered_evaluation(
        self, aggregation: Aggregation, plan: totals.EvaluationPlan, least_members: int
    ) -> _PlannedSum[Tensors]:
        def add_up() -> Tensors:
            if len(plan.members) < least_members:
                return {}
            values = np.concatenate(list(aggregation.add_up_sums(self._runtime.stored, plan)))
            specs, reader = as_specs(plan.shapes), ChunkReader([raw_bytes(values)])
            return reader.read(specs)

        async def commit(sums: Tensors) -> None:
            total = partial(_evaluation_total, plan.members, plan.examples, sums, least_members)
            pending = PendingSums(plan.model, plan.average, [])
            await self._runtime.query(lambda: self._results.publish(pending, total))
            await self._commit(plan, lambda s, _: totals.forget_offers(s, plan.name, plan.members))

        return _PlannedSum(add_up, commit)


def _evaluation_total(
    members: list[str],
    examples: int,
    sums: Tensors,
    least_members: int,
    published: Iterable[StoredCoverage],
) -> tuple[StoredCoverage, bytes]:
    """What may be kept of a total. It is judged under the job's lock, as it depends on the rest."""
    shown, metrics = without_scores(sums)
    would_reveal = totals.revealed_by(members, published, least_members) if shown else []
    kept = packed({} if would_reveal else {name: SparseSum.of(a) for name, a in shown.items()})
    return StoredCoverage(members, examples, kept.shapes, metrics, would_reveal), kept.arrays
