"""What a cluster costs, and how its work divides: python -m benchmarks.cluster

It needs the servers that `make test-cluster` installs. Sites hand back the weights that they got,
and are spread evenly over the replicas. Bytes are counted by relays, which `--timing` leaves out.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil

from benchmarks.cluster_relay import Relay
from fedscaffold import Client, Coordinator
from testbed.cluster import DaskScheduler, DaskWorker, Place, Postgres, Seaweed
from testbed.service import ServiceProcess

SETUPS = {
    "single": ("one process", 0, False),
    "1": ("1 replica", 1, False),
    "2": ("2 replicas", 2, False),
    "3": ("3 replicas", 3, False),
    "dask": ("3 replicas, Dask", 3, True),
}
WARM_UP = 2


def cpu_seconds(pid: int) -> float:
    parent = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:4]) for each in [parent, *parent.children()])


class Run:
    def __init__(self, stack: ExitStack, args: argparse.Namespace) -> None:
        self.stack, self.args = stack, args
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.services: list[ServiceProcess] = []
        self.others: dict[str, list[int]] = {"PostgreSQL": [], "S3": [], "Dask": []}
        self.relays: dict[str, Relay] = {}

    def start(self, replicas: int, dask: bool, postgres: Postgres, seaweed: Seaweed) -> None:
        if not replicas:
            self.services.append(self.stack.enter_context(ServiceProcess(self.directory / "state")))
            return
        place, flags = Place(postgres.new_database(), seaweed.new_prefix()), []
        s3 = self._reached("S3", f"127.0.0.1:{seaweed.port}")
        os.environ["AWS_ENDPOINT_URL_S3"] = f"http://{s3}"
        self.others |= {"PostgreSQL": [postgres.process.pid], "S3": [seaweed.process.pid]}
        if dask:
            scheduler = self.stack.enter_context(DaskScheduler())
            workers = [self.stack.enter_context(DaskWorker(scheduler)) for _ in range(2)]
            self.others["Dask"] = [each.process.pid for each in (scheduler, *workers)]
            flags = ["--dask", scheduler.address]
        for number in range(replicas):
            service = ServiceProcess(self.directory / str(number), *place.flags, *flags)
            self.services.append(self.stack.enter_context(service))

    def measure(self) -> Counter[str]:
        """The totals over the rounds after the warm-up."""
        args = self.args
        addresses = [self._reached(str(n), each.address) for n, each in enumerate(self.services)]
        model = {"w": np.random.default_rng(0).standard_normal(args.parameters, np.float32)}
        names = [f"site-{number}" for number in range(args.sites)]
        coordinator = self.stack.enter_context(Coordinator(self.services[0].address))
        job = coordinator.create_job("bench", model, sites=names)
        pool = self.stack.enter_context(ThreadPoolExecutor(args.sites))
        clients = [
            self.stack.enter_context(Client(address, job="bench", name=name))
            for name, address in zip(names, cycle(addresses))
        ]
        closed, readings = job.watch(), []
        for rounds in (WARM_UP, args.rounds):
            list(pool.map(_hand_back, clients, [rounds] * args.sites))
            assert all(len(next(closed).counted) == args.sites for _ in range(rounds))
            readings.append(self._reading())
        assert not any("itself" in each.log.read_text() for each in self.services), "Dask failed"
        return readings[1] - readings[0]

    def _reached(self, name: str, address: str) -> str:
        if self.args.timing:
            return address
        self.relays[name] = Relay(address)
        return self.relays[name].address

    def _reading(self) -> Counter[str]:
        found = {"seconds": time.monotonic()}
        found |= {f"cpu {n}": cpu_seconds(each.process.pid) for n, each in enumerate(self.services)}
        found |= {f"cpu {name}": sum(map(cpu_seconds, pids)) for name, pids in self.others.items()}
        for name, relay in self.relays.items():
            found |= {f"{kind} {name}": count for kind, count in relay.counts.copy().items()}
        return Counter(found)


def _hand_back(client: Client, rounds: int) -> None:
    for _ in range(rounds):
        round = client.fetch_round()
        _ = round.correction  # the SDK refuses a site that never looks at it
        round.submit(round.weights, lr_sum=0.1)


def row(run: Run, totals: Counter[str]) -> dict[str, str]:
    """CPU time and traffic are for one update, and traffic is in models."""
    args, numbers = run.args, range(len(run.services))
    updates = args.sites * args.rounds
    if args.timing:
        return {"round": f"{totals['seconds'] / args.rounds:.3f} s"}

    def cpu(*names: object) -> str:
        return " + ".join(f"{1e3 * totals[f'cpu {name}'] / updates:.1f}" for name in names)

    def models(*kinds: str) -> str:
        return f"{sum(totals[kind] for kind in kinds) / updates / (4 * args.parameters):.2f}"

    return {
        "service, ms": cpu(*numbers),
        **{f"{name}, ms": cpu(name) for name in run.others},
        "to and from sites": " + ".join(models(f"up {n}", f"down {n}") for n in numbers),
        "from S3": models("down S3"),
        "to S3": models("up S3"),
        "S3 requests": f"{totals['requests S3'] / updates:.1f}",
        "peak, MiB": f"{max(each.peak_memory() for each in run.services) >> 20}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=6)
    parser.add_argument("--parameters", type=int, default=4_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--timing", action="store_true", help="wall time; needs a quiet machine")
    args = parser.parse_args()
    print(f"{args.sites} sites, {args.parameters:,} float32 parameters, {args.rounds} rounds")
    with Postgres() as postgres, Seaweed() as seaweed:
        os.environ.update(seaweed.environment, OMP_NUM_THREADS="1")
        for number, (name, replicas, dask) in enumerate(map(SETUPS.get, args.setups)):
            with ExitStack() as stack:
                run = Run(stack, args)
                run.start(replicas, dask, postgres, seaweed)
                cells = row(run, run.measure())
            if number == 0:
                print(f"| | {' | '.join(cells)} |\n{'|---' * (len(cells) + 1)}|")
            print(f"| {name} | {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
