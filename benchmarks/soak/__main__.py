"""Trains jobs through random kills and pauses. On a broken guarantee it keeps the logs."""

import argparse
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.soak import audit
from benchmarks.soak.fleet import Fleet, cpu_seconds
from benchmarks.soak.site import SIZE, name_of
from benchmarks.soak.storm import Storm
from fedscaffold import Coordinator

# With so large a tau, Adam and Yogi converge as momentum does.
_ADAPTIVE = {"server_learning_rate": 3.0, "server_tau": 2.0, "server_beta1": 0.2}
JOBS = {
    "plain": {},
    "momentum": {"server_momentum": 0.2, "averaging": 0.1, "sums": {"b": (SIZE,)}},
    "adam": {"server_optimizer": "adam", **_ADAPTIVE, "averaging": 0.1, "corrected": ["w"]},
    "yogi": {"server_optimizer": "yogi", **_ADAPTIVE, "sums": {"b": (SIZE,)}},
    # Only a buffer's step is not rounded.
    "int8": {"download_compression": "int8", "server_momentum": 0.2, "buffers": ["tally"]},
}
# Masks would stretch the steps of `tally`, whose variates are made up.
_MASKED = {"secure_aggregation": True, "corrected": ["w"]}
_MUST_BE_ZERO = (
    "lost",
    "counted twice",
    "counted though stale",
    "models that differed between sites",
)
_MOST_GROWTH = 20 << 20
_SWEEP_SECONDS = 180
"""A cluster deletes nothing until it has given up on each killed replica."""


class Soak:
    def __init__(self, given: argparse.Namespace, fleet: Fleet, coordinator: Coordinator) -> None:
        self.given, self.fleet, self.coordinator = given, fleet, coordinator
        self.chance, self.deadline = random.Random(given.seed), time.monotonic() + given.seconds
        self.counts, self.problems, self.blob_room = Counter[str](), [], 0

    def run_job(self, name: str, faults: int) -> None:
        sites = self.given.sites
        job = self.coordinator.create_job(
            name,
            {"w": np.zeros(SIZE), "tally": np.zeros(sites)},
            sites=[name_of(number) for number in range(sites)],
            round_timeout=0.2,
            retire_after_rounds=2,
            keep_models=5,
            **JOBS[name] | (_MASKED if self.given.masked else {}),
        )
        started, cpu = time.monotonic(), cpu_seconds()
        storm = Storm(job, self.fleet, sites, self.chance, self.deadline)
        storm.rage(faults)
        seconds, cpu = time.monotonic() - started, cpu_seconds() - cpu
        print(f"{name} had {faults} faults in {seconds:.0f} s and {cpu:.0f} CPU-seconds")
        storm.calm(self.given.calm)
        self._audit(storm)

    def await_sweep(self) -> None:
        give_up_at = time.monotonic() + _SWEEP_SECONDS
        while (blobs := self.fleet.count_blobs()) > self.blob_room:
            if time.monotonic() > give_up_at:
                self.problems.append(f"{blobs} blobs are left, not {self.blob_room}")
                return
            time.sleep(1)

    def _audit(self, storm: Storm) -> None:
        job, sites, options = storm.job, storm.sites, storm.job.status().options
        counts = audit.count_updates(job, self.fleet, sites)
        self.counts.update(storm.faults)
        self.counts.update(counts | {"checks of c": len(storm.invariant_errors)})
        self.blob_room += audit.blobs_at_rest(options, sites)
        first, *_, last_at_work, last = storm.footprints
        tally_error = audit.tally_error(job, sites, is_buffer="buffers" in JOBS[job.name])
        found_and_allowed = {
            "error of c": (np.max(storm.invariant_errors), 1e-12),
            "error against the history": (tally_error, 1e-9),
            "distance to the optimum": (audit.distance_to_optimum(job, sites), 1e-9),
            "error of the totals": (audit.totals_error(job, sites) if options.sums else 0, 1e-9),
            "growth of memory": (last.memory - first.memory, _MOST_GROWTH),
            "growth of open files": (last_at_work.open_files - first.open_files, 2 * sites),
        }
        print("  " + ", ".join(f"{what} {n:.2g}" for what, (n, _) in found_and_allowed.items()))
        found_and_allowed |= {what: (counts[what], 0) for what in _MUST_BE_ZERO if what in counts}
        found_and_allowed["rollbacks amiss"] = (abs(counts["rollbacks"] - storm.rollbacks), 0)
        self.problems += [
            f"{job.name}, {what} {found:.2g}"
            for what, (found, allowed) in found_and_allowed.items()
            if not found <= allowed
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", action="store_true", help="two replicas, PostgreSQL and S3")
    parser.add_argument("--masked", action="store_true", help="with secure aggregation")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS], help="run in turn")
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--faults", type=int, default=1000, help="shared among the jobs")
    parser.add_argument("--calm", type=int, default=40, help="rounds after each job's faults")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--seconds", type=float, default=3600, help="after which it fails")
    given, started = parser.parse_args(), time.monotonic()
    logging.getLogger("fedscaffold").setLevel(logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["OMP_NUM_THREADS"] = "1"
    directory = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"the logs are in {directory}")
    with Fleet(directory) as fleet:
        fleet.start(cluster=given.cluster)
        with Coordinator(fleet.addresses, retry_timeout=120) as coordinator:
            soak = Soak(given, fleet, coordinator)
            for number, name in enumerate(given.jobs):
                soak.run_job(name, len(range(number, given.faults, len(given.jobs))))
        soak.await_sweep()
        totals = {"seconds": time.monotonic() - started, "CPU-seconds": cpu_seconds()}
    for what, count in (dict(soak.counts) | totals).items():
        print(f"{what}: {count:.0f}")
    if soak.problems:
        sys.exit(f"FAILED: {'; '.join(soak.problems)}")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
