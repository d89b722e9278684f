"""The figures that the project steers by, each worked out from runs of one group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.rounds.plan import BOTH_WAYS, HEAD_ONLY
from benchmarks.rounds.systems import FLOOR, FLOWER, OURS, SYNCING_FLOOR

Result = dict[str, Any]


@dataclass(frozen=True)
class Target:
    work: str
    wanted: str
    group: str
    labels: tuple[str, ...]
    measured: Callable[..., str]
    """Takes the result of each of `labels`."""


def _ratio(words: str) -> Callable[[Result, Result], str]:
    return lambda one, other: f"{one['round_seconds'] / other['round_seconds']:.2f} {words}"


def _speeds(run: Result) -> str:
    up, down = run["megabits_up"], run["megabits_down"]
    return f"{up / down:.2f} of the download's speed ({up:.0f} and {down:.0f} Mbit/s)"


def _memory(run: Result) -> str:
    return f"{run['peak_bytes'] >> 20} MiB"


_FASTER = _ratio("times as fast as Flower's FedAvg")
_LOOPBACK = "loopback, 8 sites, 11.7 million parameters"

TARGETS = [
    Target(
        "100 Mbit/s, 40 ms, int8 both ways, all tensors corrected",
        "at least 2.5",
        "link",
        (FLOWER, BOTH_WAYS),
        _FASTER,
    ),
    Target("the same, only a head corrected", "at least 3", "link", (FLOWER, HEAD_ONLY), _FASTER),
    Target("an upload over a 150 ms round trip", "at least 0.33", "far", (OURS,), _speeds),
    Target(_LOOPBACK, "at most 2.5", "peers", (OURS, FLOOR), _ratio("times bare gRPC's time")),
    Target(
        "the same", "", "peers", (OURS, SYNCING_FLOOR), _ratio("times that of gRPC and the disk")
    ),
    Target("100 sites", "under 300 MiB", "sites", ("100 sites",), _memory),
    Target("124 million parameters", "under 300 MiB", "size", ("124 million parameters",), _memory),
]
