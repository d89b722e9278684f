"""The benchmark's main figures, each worked out from runs of one group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.rounds.plan import BOTH_WAYS, HEAD, HEAD_ONLY, MASKED, MASKED_INT8
from benchmarks.rounds.systems import FLOOR, FLOWER, OURS, SYNCING_FLOOR

Result = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    work: str
    group: str
    labels: tuple[str, ...]
    measured: Callable[..., str]
    """Takes the result of each of `labels`."""


def _ratio(words: str, field: str = "round_seconds") -> Callable[[Result, Result], str]:
    return lambda one, other: f"{one[field] / other[field]:.2f} {words}"


def _speeds(run: Result) -> str:
    up, down = run["megabits_up"], run["megabits_down"]
    return f"{up / down:.2f} of the download's speed ({up:.0f} and {down:.0f} Mbit/s)"


def _memory(run: Result) -> str:
    return f"{run['peak_bytes'] >> 20} MiB"


_FASTER = _ratio("times as fast as Flower's FedAvg")
_LOOPBACK = "loopback, 8 sites, 11.7 million parameters"

COMPARISONS = [
    Comparison(
        "100 Mbit/s, 40 ms, int8 both ways, all tensors corrected",
        "link",
        (FLOWER, BOTH_WAYS),
        _FASTER,
    ),
    Comparison("the same, only a head corrected", "link", (FLOWER, HEAD_ONLY), _FASTER),
    Comparison("the same, with masks", "link", (FLOWER, MASKED_INT8), _FASTER),
    Comparison("an upload over a 150 ms round trip", "far", (OURS,), _speeds),
    Comparison(_LOOPBACK, "peers", (OURS, FLOOR), _ratio("times bare gRPC's time")),
    Comparison(
        "the same", "peers", (OURS, SYNCING_FLOOR), _ratio("times that of gRPC and the disk")
    ),
    Comparison(
        "the same", "peers", (OURS, SYNCING_FLOOR), _ratio("times its CPU", "server_cpu_seconds")
    ),
    Comparison("the same, a head corrected", "peers", (FLOWER, HEAD), _FASTER),
    Comparison("the same, with masks", "peers", (FLOWER, MASKED), _FASTER),
    Comparison("the same", "peers", (MASKED, HEAD), _ratio("times as long as in the clear")),
    Comparison("100 sites", "sites", ("100 sites",), _memory),
    Comparison("124 million parameters", "size", ("124 million parameters",), _memory),
]
