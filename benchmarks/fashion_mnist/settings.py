"""The runs that the benchmark compares."""

from dataclasses import dataclass
from typing import Literal

SITES = 10
MOMENTUM = 0.9
DELTA = 1e-5

Split = Literal["iid", "two-labels", "one-label"]
# "textbook" takes c_i from (x − y) / lr_sum in spite of the momentum.
Method = Literal["scaffold", "fedavg", "pooled", "textbook"]


@dataclass(frozen=True)
class Setting:
    split: Split
    method: Method
    variant: str = ""
    rounds: int = 40
    steps: int = 20
    batch: int = 32
    lr: float = 0.01
    sites_per_round: int = SITES
    network: Literal["lenet", "tanh-lenet", "small", "linear"] = "lenet"
    epsilon: float | None = None

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.split, self.method, self.variant)))


_BOTH: tuple[Method, ...] = ("scaffold", "fedavg")
_SPLITS: tuple[Split, ...] = ("two-labels", "one-label", "iid")

SETTINGS = [
    *(Setting(split, method) for split in _SPLITS for method in _BOTH),
    Setting("iid", "pooled"),
    *(
        Setting("two-labels", method, "private", network="small", rounds=10, batch=60, epsilon=3)
        for method in _BOTH
    ),
    *(Setting("one-label", method, "tanh", network="tanh-lenet") for method in _BOTH),
    *(Setting("one-label", method, "linear", network="linear") for method in _BOTH),
    Setting("two-labels", "textbook"),
    *(
        Setting("one-label", method, "short-rounds", rounds=160, steps=5, lr=0.002)
        for method in _BOTH
    ),
]
