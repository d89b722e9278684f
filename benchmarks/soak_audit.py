"""Sets what the sites were told against what the service says, and against the model itself."""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from soak_fleet import Fleet
from soak_site import loss_of, name_of

from fedscaffold import Job


@dataclass(frozen=True)
class Counts:
    acknowledged: int
    repeats: int
    stale: int
    lost: int
    """Acknowledged, and not counted."""
    double_counted: int
    """Accepted more than once."""
    counted_though_stale: int
    tally_error: float
    """How far the model is from counting each update in the history once."""


def count_updates(job: Job, fleet: Fleet, sites: int) -> Counts:
    history, receipts = job.history(), Counter[tuple[int, str, str]]()
    for number in range(sites):
        for line in fleet.receipts_of(number).read_text().splitlines():
            round, status = line.split()
            receipts[int(round), name_of(number), status] += 1
    accepted, repeated, stale = (
        {(round, name) for round, name, given in receipts if given == status}
        for status in ("accepted", "duplicate", "stale")
    )
    counted = {(summary.number, name) for summary in history for name in summary.counted}
    shares = Counter[str]()
    for summary in history:
        shares.update(dict.fromkeys(summary.counted, 1 / len(summary.counted)))
    tally = job.weights()["tally"]
    return Counts(
        acknowledged=len(accepted | repeated),
        repeats=len(repeated),
        stale=len(stale),
        lost=len((accepted | repeated) - counted),
        double_counted=sum(receipts[round, name, "accepted"] > 1 for round, name in accepted),
        counted_though_stale=len(stale & counted - accepted - repeated),
        tally_error=max(abs(tally[n] - shares[name_of(n)]) for n in range(sites)),
    )


def invariant_error(job: Job) -> float:
    """max |c − mean c_i| / max |c_i|, for a job in which no round can close."""
    while (before := job.status()).detail.startswith(("closing", "recomputing")):
        time.sleep(0.01)
    holders = [name for name, member in before.members.items() if member.variate_age is not None]
    c, variates = job.variates(), [job.variates(name) for name in holders]
    # Those who rejoin meanwhile have zero variates, and an open round's c leaves them out.
    counts = range(len(holders), job.status().enrolled + 1)

    def error(tensor: str, count: int) -> float:
        values = np.array([each[tensor] for each in variates])
        return float(np.abs(c[tensor] - values.sum(0) / count).max() / np.abs(values).max())

    return min(max(error(tensor, count) for tensor in c) for count in counts) if holders else 0.0


def distance_to_optimum(job: Job, sites: int) -> float:
    a, b = map(np.array, zip(*map(loss_of, range(sites)), strict=True))
    optimum = (a * b).sum(0) / a.sum(0)
    return float(np.linalg.norm(job.weights()["w"] - optimum) / np.linalg.norm(optimum))
