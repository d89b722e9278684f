"""The runs of the benchmark, in groups that are compared with one another."""

from dataclasses import dataclass, replace

from benchmarks.rounds.systems import FL4HEALTH, FLOOR, FLOWER, LIGHT, OURS
from benchmarks.rounds.workload import Workload

RESNET = 11_700_000


@dataclass(frozen=True)
class Run:
    label: str
    system: str
    workload: Workload


def _everyone(workload: Workload) -> list[Run]:
    return [Run(system, system, workload) for system in (OURS, FLOOR, FLOWER, FL4HEALTH)]


def _compressed(workload: Workload, *kinds: str) -> list[Run]:
    return [Run(f"{OURS}, {kind}", OURS, replace(workload, compression=kind)) for kind in kinds]


_PEERS = Workload(8, RESNET)
_LINK = Workload(4, RESNET, rounds=5, warm_up=1, megabits=100)
_FAR = replace(_LINK, round_trip=0.04)

GROUPS: dict[str, tuple[str, list[Run]]] = {
    "peers": ("8 sites, 11.7 million parameters", _everyone(_PEERS) + _compressed(_PEERS, "int8")),
    "sites": (
        "Light sites, 11.7 million parameters",
        [Run(f"{n} sites", LIGHT, Workload(n, RESNET, rounds=5)) for n in (10, 20, 50, 100)],
    ),
    "size": (
        "4 light sites",
        [
            Run(f"{size / 1e6:g} million parameters", LIGHT, Workload(4, size, rounds=5))
            for size in (12_400_000, 124_000_000)
        ],
    ),
    "small": ("10 sites, 650 parameters", _everyone(Workload(10, 650, 2, rounds=200, warm_up=20))),
    "crowd": (
        "Connected light sites, 100,000 parameters",
        [Run(f"{n:,} sites", LIGHT, Workload(n, 100_000, 2, rounds=5)) for n in (100, 1000)],
    ),
    "members": (
        "10 sampled light sites, 100,000 parameters",
        [
            Run(f"{n:,} members", LIGHT, Workload(10, 100_000, 2, rounds=100, members=n))
            for n in (100, 10_000)
        ],
    ),
    "tensors": (
        "4 sites, 10 million parameters",
        [Run(f"in {n:,}", OURS, Workload(4, 10_000_000, n)) for n in (1, 10_000)],
    ),
    "link": (
        "4 sites at 100 Mbit/s, 11.7 million parameters",
        _everyone(_LINK)
        + _compressed(_LINK, "bfloat16", "int8")
        + [Run(f"{system}, 40 ms round trip", system, _FAR) for system in (OURS, FLOOR)],
    ),
}
