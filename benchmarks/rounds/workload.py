"""What one run of the benchmark does."""

import json
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Workload:
    sites: int
    parameters: int
    tensors: int = 62  # as many as ResNet-18 trains
    rounds: int = 7
    warm_up: int = 2
    members: int | None = None
    """If set, each round samples `sites` of this many."""
    compression: str | None = None
    """Of uploads."""
    download_compression: str | None = None
    algorithm: str = "scaffold"
    form: str = "lr_sum"
    """How a site gives its new variate: this, or "variate"."""
    corrected_tensors: int | None = None
    """If set, only this many of the last tensors have variates."""
    masked: bool = False
    """With secure aggregation."""
    tls: bool = False
    """With tokens, as `fedscaffold init` sets a service up."""
    megabits: float | None = None
    """If set, each site's link is throttled to this many a second, each way."""
    round_trip: float = 0.0
    """Seconds that each site's link adds."""

    @property
    def all_rounds(self) -> int:
        return self.warm_up + self.rounds

    @property
    def model_bytes(self) -> int:
        return 4 * self.parameters

    def model(self) -> dict[str, NDArray[np.float32]]:
        values = np.resize(pattern(), self.parameters)
        return {f"t{n}": part for n, part in enumerate(np.array_split(values, self.tensors))}

    def job_options(self) -> dict[str, object]:
        options: dict[str, object] = {
            "algorithm": self.algorithm,
            "secure_aggregation": self.masked,
        }
        if self.download_compression:
            options["download_compression"] = self.download_compression
        if self.corrected_tensors:
            options["corrected"] = [f"t{n}" for n in range(self.tensors)][-self.corrected_tensors :]
        return options

    def to_argument(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_argument(cls, text: str) -> "Workload":
        return cls(**json.loads(text))


def pattern() -> NDArray[np.float32]:
    """One chunk of weights, which every model repeats."""
    return np.random.default_rng(0).standard_normal(CHUNK_BYTES // 4, np.float32)


def chunk_sizes(total: int) -> list[int]:
    return [min(CHUNK_BYTES, total - start) for start in range(0, total, CHUNK_BYTES)]
