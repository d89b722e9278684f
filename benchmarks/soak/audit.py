"""Sets what the sites were told against what the service says, and against the model itself."""

import json
import re
import time
from collections import Counter
from contextlib import suppress

import numpy as np

from benchmarks.soak.fleet import Fleet
from benchmarks.soak.site import Vector, examples_of, loss_of, name_of
from fedscaffold import Job, JobOptions, JobStatus, RoundSummary


def count_updates(job: Job, fleet: Fleet, sites: int) -> dict[str, int]:
    history, receipts, models = job.history(), Counter[tuple[int, str, str]](), set()
    for number in range(sites):
        for line in fleet.receipts_of(job.name, number).read_text().splitlines():
            round, status, checksum = line.split()
            receipts[int(round), name_of(number), status] += 1
            models.add((round, checksum))
    accepted, repeated, stale = (
        {(round, name) for round, name, given in receipts if given == status}
        for status in ("accepted", "duplicate", "stale")
    )
    counted = {(summary.number, name) for summary in history for name in summary.counted}
    rollbacks = {summary.number for summary in history if summary.rolled_back_to is not None}
    acknowledged = accepted | repeated
    # A masked update is accepted before its upload, so only `tally_error` shows how it counted.
    has_masks = job.status().options.secure_aggregation
    lost, twice = ("given up", "trained again") if has_masks else ("lost", "counted twice")
    return {
        "rounds": len({round for round, _ in counted}),
        "rollbacks": len(rollbacks),
        "acknowledged": len(acknowledged),
        "repeats": len(repeated),
        "stale": len(stale),
        lost: sum(round not in rollbacks for round, _ in acknowledged - counted),
        twice: sum(receipts[round, name, "accepted"] > 1 for round, name in accepted),
        "counted though stale": len(stale & counted - acknowledged),
        "models that differed between sites": len(models) - len(dict(models)),
    }


def tally_error(job: Job, sites: int, *, is_buffer: bool) -> float:
    """How far the model and its average are from counting each update in the history once."""
    options = job.status().options
    stepping = JobOptions() if is_buffer else options
    tally, average = _replay(job.history(), sites, stepping, options.averaging or 0)
    errors = [job.weights()["tally"] - tally]
    if options.averaging:
        errors.append(job.weights("average")["tally"] - average)
    return float(np.abs(errors).max())


def _replay(
    history: list[RoundSummary], sites: int, options: JobOptions, averaging: float
) -> tuple[Vector, Vector]:
    """By the equations in docs/algorithm.md."""
    beta1, beta2, tau = options.server_beta1, options.server_beta2, options.server_tau
    x = average = np.zeros(sites)
    m, v, models = 0.0, tau**2, {0: x}
    for summary in history:
        if summary.rolled_back_to is not None:
            x = average = models[summary.rolled_back_to]
            m, v = 0.0, tau**2
        elif summary.counted:
            d = np.array([examples_of(n) * (name_of(n) in summary.counted) for n in range(sites)])
            d = d / d.sum()
            if options.server_optimizer == "sgd":
                step = m = options.server_momentum * m + d
            else:
                m = beta1 * m + (1 - beta1) * d
                pull = v - d**2 if options.server_optimizer == "adam" else d**2 * np.sign(v - d**2)
                v = v - (1 - beta2) * pull
                step = m / (np.sqrt(v) + tau)
            x = x + options.server_learning_rate * step
            average = average + averaging * (x - average)
        models[summary.number] = x
    return x, average


def invariant_error(job: Job, fleet: Fleet, sites: int) -> float | None:
    """max |c − weighted mean c_i| / max |c_i|, for a job in which no round can close."""
    while re.search("closing|recomputing|masked upload", (before := job.status()).detail):
        time.sleep(0.01)
    holders = [name for name, member in before.members.items() if member.variate_age is not None]
    c = job.variates()
    if not before.options.secure_aggregation:
        variates = [job.variates(name) for name in holders]
    elif before.state == "running":
        variates = [_variate_at_site(fleet, before, name, c) for name in holders]
    else:  # the sites are deleting theirs
        return None
    if not holders:
        return float(max(np.abs(values).max() for values in c.values()))
    examples = {name_of(number): examples_of(number) for number in range(sites)}
    weights = np.array([examples[name] for name in holders])
    # Those who rejoin meanwhile have zero variates, and an open round's c leaves them out.
    enrolled = (name for name, m in job.status().members.items() if m.state == "enrolled")
    totals = range(weights.sum(), sum(examples[name] for name in enrolled) + 1)

    def error(tensor: str, total: int) -> float:
        values = np.array([each[tensor] for each in variates])
        return float(np.abs(c[tensor] - weights @ values / total).max() / np.abs(values).max())

    return min(np.max([error(tensor, total) for tensor in c]) for total in totals)


def _variate_at_site(fleet: Fleet, status: JobStatus, name: str, like: dict) -> dict[str, Vector]:
    """A masked job's c_i, from the file that the site wrote in the last round that counted it."""
    wanted = status.model - status.members[name].variate_age + 1
    for path in (fleet.directory / name).glob("masked-jobs/*/*.npz"):
        with suppress(FileNotFoundError), np.load(path) as saved:
            about = json.loads(saved["about"].item())
            if about["counted_round"] == wanted:
                ends = np.cumsum([values.size for values in like.values()])
                return dict(
                    zip(like, np.split(saved["weighted"] / about["weight"], ends), strict=False)
                )
    raise RuntimeError(f"{name} has no variate from round {wanted - 1}")


def distance_to_optimum(job: Job, sites: int) -> float:
    a, b = map(np.array, zip(*map(loss_of, range(sites)), strict=True))
    examples = np.array([examples_of(number) for number in range(sites)])
    optimum = examples @ (a * b) / (examples @ a)
    return float(np.linalg.norm(job.weights()["w"] - optimum) / np.linalg.norm(optimum))


def totals_error(job: Job, sites: int) -> float:
    totals, expected = job.totals(), sum(loss_of(number)[1] for number in range(sites))
    examples = sum(map(examples_of, range(sites)))
    return max(np.abs(totals.sums["b"] - expected).max(), abs(totals.examples - examples))


def blobs_at_rest(options: JobOptions, sites: int) -> int:
    """A variate for each site, their total, the kept models, and what the options add."""
    models = options.keep_models * (2 if options.download_compression else 1)
    moments = bool(options.server_momentum) if options.server_optimizer == "sgd" else 2
    return sites + 1 + models + moments + bool(options.averaging) + bool(options.sums)
