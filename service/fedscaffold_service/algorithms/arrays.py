"""How an algorithm declares the arrays that it keeps from round to round.

The rest of the service stores, sweeps, backs up and checks them by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fedscaffold._contract.manifest import Array

Extent = Literal["model", "frozen", "trainable", "variate", "variate_sum", "step"]
"""Which of a job's tensors an array covers, and in which dtype. tensors/layout.py has the rule."""
Kept = Mapping[str, Array]
"""One block of each kept array, by name. An array that no round has made yet is missing."""


@dataclass(frozen=True)
class KeptArray:
    name: str
    """It is stored, so it never changes."""
    extent: Extent
    holds: str


MODEL = KeptArray("model", "model", "the model")
STEP = KeptArray("step", "step", "the rounded step")
VARIATE_SUM = KeptArray("variate_sum", "variate_sum", "the server's variate")
