"""Verifies what a store holds: its database, every checksum, and the invariant."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.records import Evaluation
from fedscaffold.errors import CorruptData, StorageError
from fedscaffold_service.maintenance.archive import SUMS_TABLES
from fedscaffold_service.maintenance.snapshot import Snapshot, inventory, snapshot
from fedscaffold_service.rules import membership
from fedscaffold_service.rules.records import StoredCoverage, StoredRoundSummary
from fedscaffold_service.store.database import decode
from fedscaffold_service.store.interface import Store
from fedscaffold_service.tensors.stored import StoredTensors
from fedscaffold_service.tensors.sums import unpacked

_FLOAT64 = np.finfo(np.float64)


@dataclass(frozen=True)
class Invariant:
    members: int
    error: float
    """max |c − weighted mean of the c_i|"""
    tolerance: float
    """The most that rounding can explain."""


@dataclass
class JobCheck:
    job: str
    model: int | None = None
    blobs: int = 0
    bytes: int = 0
    """These two count what passed its checksums."""
    invariant: Invariant | None = None
    not_measured: str | None = None
    """Why there is no `invariant`."""
    faults: list[str] = field(default_factory=list)

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except (CorruptData, StorageError) as fault:
            self.faults.append(str(fault))


def check_job(store: Store, name: str) -> JobCheck:
    result = JobCheck(name, not_measured="stored data is damaged")
    with result.noting_faults(), snapshot(store, name) as job:
        result.model = job.state.record.model
        for item in inventory(job.state, job.layout).values():
            with result.noting_faults():
                result.bytes += sum(frame.nbytes for frame in item.read(job.blobs))
                result.blobs += 1
        if not result.faults:
            _check_invariant(job, result)
        _check_results(job)
    return result


def _check_results(job: Snapshot) -> None:
    count = 0
    for text in job.history():
        decode(text, StoredRoundSummary)
        count += 1
    if count != (expected := job.state.record.sequence):
        raise CorruptData(f"the history has {count} of its {expected} entries")
    for _, member, text in job.evaluations():
        decode(text, Evaluation if member else dict[str, float])
    for table in SUMS_TABLES.values():
        for entry in job.sums(table):
            unpacked(decode(entry.record, StoredCoverage).shapes, [entry.arrays])


def _check_invariant(job: Snapshot, result: JobCheck) -> None:
    result.not_measured = _reason_not_to_measure(job)
    if result.not_measured is None:
        found = result.invariant = _measure(job)
        if not found.error <= found.tolerance:
            result.faults.append(
                f"c is {found.error:.3g} from the mean of the members' variates, and rounding "
                f"explains {found.tolerance:.3g}"
            )


def _reason_not_to_measure(job: Snapshot) -> str | None:
    if not job.state.algorithm.keeps_variates:
        return "FedAvg keeps no variates"
    if job.state.options.secure_aggregation:
        return "the job has masks, so only its sites hold their variates"
    if not membership.total_weight(job.state):
        return "no member is enrolled"
    if job.state.record.variate_sum_is_stale:
        return "a member has just departed, so c is recomputed before the next round"
    return None


def _measure(job: Snapshot) -> Invariant:
    """Compares the c that the next round would hand out with a sum from nothing."""
    state, stored, record = job.state, StoredTensors(job.blobs), job.state.record
    members = [m for m in state.members.values() if m.standing == "enrolled" and state.trains(m)]
    terms = [(state.weight_of(member), member.variate) for member in members if member.variate]
    weight = sum(map(state.weight_of, members))
    if initial_weight := weight - sum(each for each, _ in terms):
        terms.append((initial_weight, record.initial_variates or ""))
    c = membership.server_variate(state)
    error = largest = 0.0
    for block in job.layout.corrected:
        mean = np.zeros(block.size)
        for each, blob in terms:
            c_i = stored.variate(blob or None, block).astype(np.float64)
            mean += each / weight * c_i
            largest = max(largest, equations.magnitude(c_i))
        # Not `max`, which would drop a NaN.
        error = np.maximum(error, np.abs(stored.server_variate(c, block) - mean).max())
    # Each round adds up to one difference for each member to the stored sum, and each addition
    # rounds a value no larger than the number of members times the largest term since the last
    # sum from nothing.
    roundings = 2 * (record.sequence + 1) * (len(members) + 2)
    scale = max(largest, record.variate_peak / weight * len(members))
    return Invariant(
        len(members), float(error), float(roundings * (_FLOAT64.eps * scale + _FLOAT64.tiny))
    )
