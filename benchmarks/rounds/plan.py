"""The runs of the benchmark, in groups that are compared with one another."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.rounds.systems import FL4HEALTH, FLOOR, FLOWER, LIGHT, OURS, SYNCING_FLOOR, TIMED
from benchmarks.rounds.workload import Workload

RESNET = 11_700_000
BOTH_WAYS = f"{OURS}, int8 both ways"
HEAD_ONLY = f"{BOTH_WAYS}, a head corrected"
HEAD = f"{OURS}, a head corrected"
MASKED = f"{HEAD}, masks"
MASKED_INT8 = f"{MASKED}, int8 downloads"


@dataclass(frozen=True)
class Run:
    label: str
    system: str
    workload: Workload
    quick_rounds: int = 0
    """How many `--quick` times. With none, it leaves the run out."""


def quick(runs: list[Run]) -> list[Run]:
    return [
        replace(run, workload=replace(run.workload, rounds=run.quick_rounds))
        for run in runs
        if run.quick_rounds
    ]


def _of(system: str, workload: Workload, quick_rounds: int = 0) -> Run:
    return Run(system, system, workload, quick_rounds)


def _ours(label: str, workload: Workload, quick_rounds: int = 0, **changes: Any) -> Run:
    return Run(label, OURS, replace(workload, **changes), quick_rounds)


_INT8 = {"compression": "int8", "download_compression": "int8"}
# ResNet-18's last layer has 4% of its parameters, and these tensors have 5%.
_HEAD = {"corrected_tensors": 3}
_MASKS = {"masked": True, **_HEAD}
_PEERS = Workload(8, RESNET, warm_up=1)
_SMALL = Workload(10, 650, 2, rounds=200, warm_up=20)
_LINK = Workload(4, RESNET, rounds=5, warm_up=1, megabits=100, round_trip=0.04)
_FAR = Workload(1, RESNET, rounds=5, warm_up=1, round_trip=0.15)

GROUPS: dict[str, tuple[str, list[Run]]] = {
    "peers": (
        "8 sites, 11.7 million parameters",
        [
            _of(OURS, _PEERS, 5),
            _ours(HEAD, _PEERS, 5, **_HEAD),
            _ours(MASKED, _PEERS, 5, **_MASKS),
            _of(FLOOR, _PEERS, 5),
            _of(SYNCING_FLOOR, _PEERS, 5),
            _ours(f"{OURS}, TLS and tokens", _PEERS, 3, tls=True),
            _ours(f"{OURS}, the variate form", _PEERS, 3, form="variate"),
            _ours(f"{OURS}, int8 uploads", _PEERS, compression="int8"),
            _ours(BOTH_WAYS, _PEERS, **_INT8),
            _of(FLOWER, _PEERS, 3),
            _of(FL4HEALTH, _PEERS, 2),
        ],
    ),
    "link": (
        "4 sites at 100 Mbit/s and 40 ms, 11.7 million parameters",
        [
            _of(OURS, _LINK, 2),
            _ours(f"{OURS}, bfloat16 uploads", _LINK, compression="bfloat16"),
            _ours(f"{OURS}, int8 uploads", _LINK, compression="int8"),
            _ours(BOTH_WAYS, _LINK, 3, **_INT8),
            _ours(HEAD_ONLY, _LINK, 3, **_HEAD, **_INT8),
            _ours(MASKED_INT8, _LINK, 3, **_MASKS, download_compression="int8"),
            _ours(f"{BOTH_WAYS}, FedAvg", _LINK, 3, algorithm="fedavg", **_INT8),
            _of(FLOOR, _LINK),
            _of(FLOWER, _LINK, 3),
            _of(FL4HEALTH, _LINK),
        ],
    ),
    "far": ("1 site at 150 ms, 11.7 million parameters", [Run(OURS, TIMED, _FAR, 3)]),
    "small": (
        "10 sites, 650 parameters",
        [
            _of(OURS, _SMALL, 200),
            _of(FLOOR, _SMALL),
            _of(SYNCING_FLOOR, _SMALL, 200),
            _of(FLOWER, _SMALL, 200),
            _of(FL4HEALTH, _SMALL),
        ],
    ),
    "sites": (
        "Light sites, 11.7 million parameters",
        [
            Run(f"{n} sites", LIGHT, Workload(n, RESNET, rounds=5, warm_up=1), quick_rounds)
            for n, quick_rounds in ((10, 0), (20, 0), (50, 0), (100, 1))
        ],
    ),
    "size": (
        "4 light sites",
        [
            Run(f"{n / 1e6:g} million parameters", LIGHT, Workload(4, n, rounds=5, warm_up=1), few)
            for n, few in ((12_400_000, 0), (124_000_000, 1))
        ],
    ),
    "masks": (
        "Light sites with masks, a head corrected",
        [
            Run(label, LIGHT, Workload(sites, size, rounds=2, warm_up=1, **_MASKS), 1)
            for label, sites, size in (
                ("100 sites, 11.7 million parameters", 100, RESNET),
                ("4 sites, 124 million parameters", 4, 124_000_000),
            )
        ],
    ),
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
}
