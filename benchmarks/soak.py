"""Trains through a storm of random kills, and then through a calm. Exits 1 on a broken guarantee.

The calm is as one service process, since restarts would hide a leak.
"""

import argparse
import logging
import random
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soak_audit
from soak_fleet import Fleet, Footprint
from soak_site import JOB, SIZE

from fedscaffold import Coordinator, Job

MIB = 1 << 20
_SERVICE_SHARE = 5
"""One kill in this many is the service's."""
_CHECKS = 5


@dataclass
class Soak:
    job: Job
    fleet: Fleet
    sites: int
    deadline: float
    invariant_errors: list[float] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)

    def storm(self, rounds: int, kills: int, chance: random.Random) -> None:
        self.reach(1)
        for count, round in enumerate(sorted(chance.choices(range(1, rounds), k=kills)), 1):
            self.reach(round)
            time.sleep(chance.uniform(0, 0.1))
            if count % _SERVICE_SHARE:
                self.fleet.restart_site(chance.randrange(self.sites))
            else:
                self.fleet.restart_service()
                self.check()
        self.reach(rounds)

    def calm(self, rounds: int) -> None:
        start = self.job.status().model
        self.job.configure(round_timeout=None, quorum=self.sites, rounds=start + rounds)
        for check in range(1, _CHECKS + 1):
            self.reach(start + rounds * check // _CHECKS)
            self.footprints.append(self.check())
        self.job.wait(self.deadline - time.monotonic())
        self.fleet.wait_for_sites()

    def reach(self, model: int) -> None:
        while (status := self.job.status()).model < model:
            self.fleet.check_alive()
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"out of time at model {status.model}: {status.detail}")
            time.sleep(0.05)

    def check(self) -> Footprint:
        """Holds the job still with a quorum that it cannot reach."""
        status = self.job.status()
        self.job.configure(quorum=self.sites + 1)
        self.invariant_errors.append(soak_audit.invariant_error(self.job))
        footprint = self.fleet.footprint(status.model)
        self.job.configure(quorum=status.options.quorum)
        return footprint

    def report(self) -> list[str]:
        """Prints the figures, and returns what is wrong with them."""
        counts = soak_audit.count_updates(self.job, self.fleet, self.sites)
        invariant = max(self.invariant_errors)
        distance = soak_audit.distance_to_optimum(self.job, self.sites)
        for name, value in vars(counts).items():
            print(f"{name.replace('_', ' ')}: {value:.6g}")
        print(f"invariant error: {invariant:.2g}, the worst of {len(self.invariant_errors)} checks")
        print(f"distance to the optimum: {distance:.2g}")
        print("round  memory MiB  open files  blobs MiB  database MiB")
        for each in self.footprints:
            print(
                f"{each.round:5}  {each.memory / MIB:10.1f}  {each.open_files:10}  "
                f"{each.blobs / MIB:9.2f}  {each.database / MIB:12.1f}"
            )
        first, *_, last_at_work, last = self.footprints
        # At rest: a variate for each site, their total and three models, with room for the tally.
        blob_room = (self.sites + 4) * 8 * (SIZE + self.sites + 2)
        holds = {
            "updates were lost": counts.lost == 0,
            "updates were counted twice": counts.double_counted == 0,
            "stale updates were counted": counts.counted_though_stale == 0,
            "the model disagrees with the history": counts.tally_error < 1e-6,
            "c is not the mean of the variates": invariant < 1e-12,
            "the model is not at the optimum": distance < 1e-9,
            "memory grew": last.memory - first.memory < 20 * MIB,
            "open files grew": last_at_work.open_files - first.open_files < self.sites,
            "blobs were left behind": self.fleet.footprint(last.round).blobs <= blob_room,
        }
        return [problem for problem, held in holds.items() if not held]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1000, help="of the storm, and of the calm")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the kills")
    parser.add_argument("--seconds", type=float, default=1800, help="after which it fails")
    given, started = parser.parse_args(), time.monotonic()
    logging.getLogger("fedscaffold").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="soak-") as directory, Fleet(Path(directory)) as fleet:
        fleet.restart_service()
        with Coordinator(fleet.address, retry_timeout=60) as coordinator:
            job = coordinator.create_job(
                JOB,
                {"w": np.zeros(SIZE), "tally": np.zeros(given.sites)},
                min_clients=given.sites,
                quorum=given.sites // 2 + 1,
                round_timeout=0.2,
                retire_after_rounds=3,
            )
            for number in range(given.sites):
                fleet.restart_site(number)
            soak = Soak(job, fleet, given.sites, started + given.seconds)
            soak.storm(given.rounds, given.kills, random.Random(given.seed))
            soak.calm(given.rounds)
            print(
                f"{job.status().model} rounds of {given.sites} sites in "
                f"{time.monotonic() - started:.0f} s, with {given.kills} kills, "
                f"{given.kills // _SERVICE_SHARE} of them the service's"
            )
            problems = soak.report()
    sys.exit(f"FAILED: {'; '.join(problems)}" if problems else 0)


if __name__ == "__main__":
    main()
