"""Takes one job through a storm of random faults, and then through a calm.

Nothing restarts in the calm, since that would hide a leak.
"""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.soak import audit
from benchmarks.soak.fleet import Fleet, Footprint
from fedscaffold import Job, ModelNotFound
from testbed.pausing import paused

_FAULTS = {"site kills": 45, "site pauses": 20, "service kills": 20, "service pauses": 15}
_CLUSTER_FAULTS = {"database kills": 1, "database pauses": 3, "bucket pauses": 3}
_FAULTS_AT_THE_START = 4
"""They do not wait for a model, so they strike while the sites join and give their sums."""
_OVERLAPPING_SHARE, _ROLLBACK_SHARE, _LONG_PAUSE_SHARE = 0.25, 0.15, 0.02
_LONG_PAUSE = 12.0
"""The other replicas free a frozen one's locks after 10 s."""
_CALM_CHECKS = 4


@dataclass
class Storm:
    job: Job
    fleet: Fleet
    sites: int
    chance: random.Random
    deadline: float
    faults: Counter[str] = field(default_factory=Counter)
    rollbacks: int = 0
    invariant_errors: list[float] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._status = self.job.status()
        for number in range(self.sites):
            self.fleet.restart_site(self._status, number)

    def rage(self, faults: int) -> None:
        weights = _FAULTS | (_CLUSTER_FAULTS if self.fleet.postgres else {})
        for count, fault in enumerate(self.chance.choices([*weights], weights.values(), k=faults)):
            if count >= _FAULTS_AT_THE_START and self.chance.random() > _OVERLAPPING_SHARE:
                self._reach(self.job.status().model + 1)
            time.sleep(self.chance.uniform(0, 0.1))
            self._strike(fault)
            self.faults[fault] += 1
        self.fleet.end_pauses()

    def calm(self, rounds: int) -> None:
        self.job.configure(round_timeout=None, quorum=self.sites)
        start = self.job.status().model
        self.job.configure(rounds=start + rounds)
        for check in range(1, _CALM_CHECKS + 1):
            self._reach(start + rounds * check // _CALM_CHECKS, pause=0.2)
            self._check()
            self.footprints.append(self.fleet.footprint())
        self.job.wait(self.deadline - time.monotonic())
        self.fleet.wait_for_sites()

    def _strike(self, fault: str) -> None:
        fleet, chance = self.fleet, self.chance
        site, service = chance.randrange(self.sites), chance.randrange(len(fleet.addresses))
        seconds = min(chance.expovariate(2), 3)
        match fault:
            case "site kills":
                fleet.restart_site(self._status, site)
            case "site pauses":
                fleet.pause(f"site-{site}", 2 * seconds)
            case "service kills":
                with ThreadPoolExecutor(1) as pool:
                    wanted = chance.random() < _ROLLBACK_SHARE
                    rollback = pool.submit(self._roll_back) if wanted else None
                    time.sleep(chance.uniform(0, 0.05) * wanted)
                    fleet.restart_service(service)
                self.rollbacks += rollback is not None and rollback.result()
                self._check()
            case "service pauses":
                is_long = chance.random() < _LONG_PAUSE_SHARE
                fleet.pause(f"service-{service}", _LONG_PAUSE if is_long else seconds)
            case "database kills":
                fleet.restart_postgres()
                self._check()
            case "database pauses" | "bucket pauses":
                with paused((fleet.s3 if "bucket" in fault else fleet.postgres).process.pid):
                    time.sleep(2 * seconds)

    def _roll_back(self) -> bool:
        if self._status.model < 2:
            return False
        try:
            self.job.rollback(self._status.model - 1)
        except ModelNotFound:
            return False
        return True

    def _reach(self, model: int, pause: float = 0.05) -> None:
        while self._status.model < model:
            self.fleet.check_alive()
            if time.monotonic() > self.deadline or self._status.state == "failed":
                raise RuntimeError(f"stuck at model {self._status.model}: {self._status.detail}")
            time.sleep(pause)
            self._status = self.job.status()

    def _check(self) -> None:
        """Holds the job still with a quorum that it cannot reach."""
        quorum = self.job.status().options.quorum
        self.job.configure(quorum=self.sites + 1)
        if (error := audit.invariant_error(self.job, self.fleet, self.sites)) is not None:
            self.invariant_errors.append(error)
        self.job.configure(quorum=quorum)
