"""Values as fixed-point words, at the scales that follow from a roster. See masking.proto."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.manifest import FLOAT32, FLOAT64, Array
from fedscaffold.v1 import masking_pb2

FEWEST_SITES, MOST_SITES = 3, 1000
LARGEST_BOUND = 1100
LEAST_RATE = 1e-100
ENROLLMENT = "enrollment"
WORD_DTYPES: dict[int, np.dtype[Any]] = {
    bits: np.dtype(f"<i{min(bits, 64) // 8}") for bits in (16, 32, 64, 128)
}

_MOST_SITES_IN_16_BITS = 128
_LEAST_EXPONENT = -960  # any weight times 2**960 is still finite
_LOW_WORD = 2.0**52


def evaluation_sum(model: int, average: bool) -> str:
    """The name of the sum that comes with a model's evaluations."""
    return f"{'average' if average else 'model'} {model}"


def bound_of(magnitude: float) -> int:
    """The exponent of the least power of two above it."""
    return math.frexp(magnitude)[1] if magnitude else -LARGEST_BOUND


def to_words(values: Array, factor: float, bits: int, random: np.random.Generator | None) -> Array:
    """The words of `factor * values`, which are flat. Those of 16 bits need `random`."""
    is_narrow = values.dtype == FLOAT32 and bits <= 32 and 1e-37 < factor < 1e38
    scaled = np.multiply(values, factor, dtype=FLOAT32 if is_narrow else FLOAT64)
    if random is not None:
        noise = random.bit_generator.random_raw(-(-scaled.size // 8)).view(np.int8)[: scaled.size]
        # Eight bits of noise, centred, leave room in a float32 beside the word's sixteen.
        scaled += (noise + FLOAT32.type(0.5)) * FLOAT32.type(2**-8)
    if bits == 128:
        high = np.rint(scaled)
        scaled = np.stack([high, (scaled - high) * _LOW_WORD], axis=1).reshape(-1)
    return np.rint(scaled, out=scaled).astype(WORD_DTYPES[bits])


def from_words(words: Array, factor: float | Array, bits: int) -> Array:
    """`factor` times what the words stand for, in float64."""
    values = words[::2] + words[1::2] / _LOW_WORD if bits == 128 else words
    return np.asarray(np.multiply(values, factor, dtype=FLOAT64))


class Roster:
    """The sites of one sum, and the terms that each of them and the service work out from it."""

    def __init__(self, number: int, entries: Sequence[masking_pb2.RosterEntry]) -> None:
        self.number, self.entries = number, entries
        self.statements = [masking_pb2.Statement.FromString(e.offer.statement) for e in entries]
        self.members = [statement.member for statement in self.statements]
        self.weights = [entry.weight for entry in entries]
        digest = hashlib.sha256(number.to_bytes(8, "little"))
        for entry in entries:
            digest.update(entry.weight.to_bytes(8, "little"))
            digest.update(hashlib.sha256(entry.offer.statement).digest())
        self.digest = digest.digest()

    def fault(self) -> str:
        """Why no site may mask in it, if that shows without knowing the job."""
        count, statements = len(self.statements), self.statements
        if not FEWEST_SITES <= count <= MOST_SITES:
            return f"its roster has {count} sites, and masks need {FEWEST_SITES} to {MOST_SITES}"
        for field in ("member", "signing_key", "exchange_key"):
            if len({getattr(each, field) for each in statements}) < count:
                return f"two of its sites have one {field}; each needs a state_dir of its own"
        if (
            len(
                {
                    (each.given, len(each.bits), len(each.rates), len(each.skews))
                    for each in statements
                }
            )
            > 1
        ):
            return "its sites were given different models, variates, configs or totals"
        return "" if min(self.weights) else "one of its sites has no weight"

    def exposed_tensor(self, names: Mapping[int, str]) -> str:
        """Says which tensor too few sites have trained for its sum to hide them, if any.

        `names` has those that any site left unchanged, by their places among the uploaded ones.
        """
        activity = np.array([each.activity for each in self.statements], int)
        has_trained = activity != masking_pb2.ACTIVITY_UNTRAINED
        has_step = has_trained & (activity != masking_pb2.ACTIVITY_UNCHANGED)
        has_moved = (activity == masking_pb2.ACTIVITY_MOVED).any(0)
        trainers = np.where(has_moved, has_step, has_trained).sum(0)
        if not (is_exposed := (trainers > 0) & (trainers < FEWEST_SITES)).any():
            return ""
        place = int(is_exposed.argmax())
        return (
            f"only {trainers[place]} of its sites trained tensor {quoted(names[place])}, and masks "
            f"need {FEWEST_SITES}; make the tensor local, or fork the job with "
            "secure_aggregation=False"
        )

    @cached_property
    def rates(self) -> Array:
        """The common one of each uploaded tensor, to which the sites stretch their steps.

        At the harmonic mean, the stretched steps average to a mix of the sites' own. It is less as
        that mix gives small sites more than their weight, since their variates then overshoot.
        """
        rates = np.array([each.rates for each in self.statements])
        weights = np.array(self.weights, float)[:, None] * (rates > 0)
        rates[rates == 0] = 1
        # NumPy's own sum may take the sites in another order, and all must get the same bits.
        whole = np.maximum(sum(weights), 1)
        harmonic = sum(weights) / np.maximum(sum(weights / rates), LEAST_RATE)
        excess = sum(weights * np.maximum(harmonic / rates - 1, 0)) / whole
        return np.asarray(harmonic / (1 + excess * excess))

    def factors(self, member: str) -> Array:
        """What a site multiplies each piece by: its weight, and a step by its stretch too."""
        place = self.members.index(member)
        own = np.array(self.statements[place].rates)
        factors = np.full(self._bounds.shape[1], float(self.weights[place]))
        factors[: len(own)] *= np.divide(self.rates, own, out=np.ones(len(own)), where=own > 0)
        return factors

    @cached_property
    def follows(self) -> Array:
        """For each corrected tensor, whether its variates go by the steps.

        Otherwise the two sums would leave only the one or two sites whose steps are askew.
        """
        skews = np.sort([each.skews for each in self.statements], axis=0)
        return np.asarray(4 * skews[-FEWEST_SITES] <= skews[-1])

    @cached_property
    def sends_steps_alone(self) -> bool:
        has_rates = np.count_nonzero(self.rates) == len(self.follows)
        untrained = (masking_pb2.ACTIVITY_UNTRAINED in each.activity for each in self.statements)
        return bool(has_rates and self.follows.all() and not any(untrained))

    @cached_property
    def bits(self) -> list[int]:
        """Of each piece that travels."""
        least = 32 if len(self.statements) > _MOST_SITES_IN_16_BITS else 16
        asked = np.max([each.bits for each in self.statements], axis=0, initial=least)
        return list(map(int, asked[: len(asked) - self.sends_steps_alone * len(self.follows)]))

    @cached_property
    def scales(self) -> list[float]:
        """What a word of 1 stands for, in each piece that travels."""
        top = self._bounds.max(0)
        terms = zip(self.members, self._bounds - top, strict=True)
        most = sum(np.ldexp(self.factors(member), below) for member, below in terms)
        exponents = (top + np.frexp(most * 16 / 15)[1])[: len(self.bits)]
        exponents -= np.minimum(self.bits, 64) - 1
        return list(map(float, np.ldexp(1.0, np.maximum(exponents, _LEAST_EXPONENT))))

    @cached_property
    def _bounds(self) -> Array:
        return np.array([each.bounds for each in self.statements], int)
