"""A site's part in a round's sum: its steps, its variate, and what it asks of the roster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import ml_dtypes
import numpy as np

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.compression import slices
from fedscaffold._contract.encoding import Encoding
from fedscaffold._contract.equations import magnitude, squared_norm, step_between
from fedscaffold._contract.manifest import FLOAT32, FLOAT64, FLOATS, Array, Manifest, Tensors
from fedscaffold._contract.words import LEAST_RATE, Roster, bound_of, from_words
from fedscaffold._site.aggregation.masked.folder import JobFolder, Variate
from fedscaffold._site.aggregation.masked.pieces import Pieces
from fedscaffold.errors import InvalidUpdate
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2

_LARGEST_VARIATE = {FLOAT32: 8e37, FLOAT64: 1e100}
# Near the optimum, a tensor with fewer elements, or one that moves by fewer roundings at one site,
# may stand still at another by chance.
_FEWEST_ELEMENTS, _FEWEST_ROUNDINGS = 8, 256
_WEIGHT = "weight"


@dataclass(frozen=True)
class Start:
    """What a round started from."""

    given: masking_pb2.Given
    x: Tensors
    c: Tensors
    c_i: Tensors
    variate: Variate | None
    """None while the site has the initial one."""
    is_compressed: bool


@dataclass(frozen=True)
class UpdateRules:
    """What a site asks of a round's roster."""

    only_with: Sequence[str] | None
    """The members of a study or a refit. Their steps are all alike, and so need no rates."""
    examples: Sequence[int] | None
    """If it checks its weight: the numbers of rows that it has given, from that at enrollment."""


class UpdatePieces(Pieces):
    def __init__(
        self,
        manifest: Manifest,
        header: pb.UpdateHeader,
        arrays: Sequence[Array],
        start: Start,
        rules: UpdateRules,
        folder: JobFolder,
    ) -> None:
        super().__init__()
        self._manifest, self._start, self._rules, self._folder = manifest, start, rules, folder
        self._round = header.ticket.round
        self._places = {spec.name: number for number, spec in enumerate(manifest.uploaded)}
        self._corrected = [self._places[name] for name in start.c]
        self._has_gradient = (
            list(start.variate.trained) if start.variate else [False] * len(start.c)
        )
        encoding = Encoding.of(header, manifest)
        if encoding.form == "variate_delta" and start.c:
            raise InvalidUpdate(
                "in a job with secure_aggregation the Client keeps the variate, and may start it "
                "afresh, so give the new one with variate= in place of variate_delta="
            )
        names = [spec.name for spec in manifest.trainable]
        lr_sums = dict(zip(names, encoding.lr_sums * len(names), strict=False))
        self._untrained = {names[place] for place in encoding.untrained}
        # An uncorrected tensor needs no lr_sum, so a zero says nothing of it.
        self._untrained.update(name for name in start.c if lr_sums.get(name) == 0)
        with np.errstate(all="ignore"):
            squares = self._add_steps(arrays)
            variates = dict(zip(start.c, arrays[len(manifest.uploaded) :], strict=False))
            self.norms = masking_pb2.UpdateNorms(
                update=math.sqrt(sum(squares[name] for name in names)),
                variate=math.sqrt(self._add_gradients(lr_sums, variates, squares)),
            )
        if lr_sums and not (any(lr_sums.values()) or self.norms.update):
            self._untrained.update(names)
        for name in self._untrained:
            self.statement.activity[self._places[name]] = masking_pb2.ACTIVITY_UNTRAINED
        if start.variate is not None:
            self.statement.counted_round = start.variate.counted_round
            self.statement.counted_roster = bytes.fromhex(start.variate.roster_digest)
            drifts = (squared_norm(c - start.c_i[name]) for name, c in start.c.items())
            self.norms.drift = math.sqrt(sum(drifts))

    def _add_steps(self, arrays: Sequence[Array]) -> dict[str, float]:
        """Returns each tensor's squared norm."""
        squares = {}
        for spec, y in zip(self._manifest.uploaded, arrays, strict=False):
            x, bits = self._start.x[spec.name], 64
            is_whole = spec.kind == "buffer" and spec.dtype == FLOAT64  # y - x would be rounded
            if spec.kind == "trainable":
                step = step_between(x, y)
                bits = 16 if self._start.is_compressed else 8 * step.itemsize
            else:
                step = np.array(y, FLOAT64)
                if not is_whole:
                    step -= x.astype(FLOAT64)
            squares[spec.name], largest = squared_norm(step), magnitude(step)
            if not math.isfinite(squares[spec.name]):
                problem = "has moved too far" if np.isfinite(y).all() else "holds NaN or infinity"
                raise InvalidUpdate(f"tensor {quoted(spec.name)} {problem}")
            if spec.name in self._untrained and largest:
                raise InvalidUpdate(f"tensor {quoted(spec.name)} is untrained, but has changed")
            self.add(step, bound_of(largest), bits)
            change = magnitude(step - x) if is_whole else largest
            if not change:
                self.statement.activity.append(masking_pb2.ACTIVITY_UNCHANGED)
            elif _is_far(change, x) and not self._rules.only_with:
                self.statement.activity.append(masking_pb2.ACTIVITY_MOVED)
            else:
                self.statement.activity.append(masking_pb2.ACTIVITY_UNSPECIFIED)
            self.statement.rates.append(0)
        return squares

    def _add_gradients(
        self, lr_sums: dict[str, float], variates: Tensors, squares: dict[str, float]
    ) -> float:
        """Adds each mean corrected gradient. Returns the squared norm of the raw ones."""
        start, statement, raw_squares = self._start, self.statement, 0.0
        for place, (name, c) in enumerate(start.c.items()):
            correction = np.subtract(c, start.c_i[name], dtype=FLOAT64).reshape(-1)
            step, rate, skew = self.arrays[self._places[name]], 0.0, 0.0
            if name in self._untrained:
                # It must stop pulling on the tensor, and taking its own variate out would show it.
                statement.restarts_variates |= self._has_gradient[place]
                m = np.zeros(c.size) if self._has_gradient[place] else c.reshape(-1) + correction
            elif lr_sums:
                m = np.divide(step, -(rate := lr_sums[name]), dtype=FLOAT64)
            else:
                m = variates[name].reshape(-1) + correction
                if length := math.sqrt(squared_norm(m)):
                    rate = math.sqrt(squares[name]) / length
                    skew = math.sqrt(squared_norm(step / rate + m)) / length if rate else 1.0
            if self._rules.only_with or not (rate == 0 or LEAST_RATE <= rate <= 1 / LEAST_RATE):
                rate, skew = 0.0, 1.0
            if not (largest := magnitude(m)) <= _LARGEST_VARIATE[c.dtype]:
                raise InvalidUpdate(
                    f"the variate of tensor {quoted(name)} is NaN, infinite or too large"
                )
            raw_squares += squared_norm(m - correction)
            self._has_gradient[place] |= name not in self._untrained
            statement.rates[self._places[name]] = rate
            statement.skews.append(skew if skew <= 2 else 2)
            by_step = magnitude(step) / rate if rate and skew else 0
            self.add(m, bound_of(max(largest, by_step)), 8 * c.itemsize)
        return raw_squares

    def fault(self, roster: Roster) -> str:
        only_with, last, weight = self._rules.only_with, self._start.variate, self._weight(roster)
        if only_with and roster.members != list(only_with):
            return "its roster is not that of the totals"
        if not self._accepts_weight(roster):
            return f"it weighs this site by {weight}; if that is right, give Client(examples=)"
        if last is not None:
            if self._round < last.counted_round or weight != last.weight:
                return "its round or its weight does not fit the variate that this site has"
            for each in roster.statements:
                is_in_step = each.counted_roster == self.statement.counted_roster
                is_ahead = each.counted_round > last.counted_round
                if each.member in last.roster and not (is_in_step or is_ahead):
                    return "its sites were told different things about which rounds have counted"
        return roster.exposed_tensor(dict(enumerate(self._places)))

    def _accepts_weight(self, roster: Roster) -> bool:
        """Two sums that weighed one site differently would show that site."""
        if (examples := self._rules.examples) is None:
            return True
        weight = self._weight(roster)
        if (first := self._folder.recall(_WEIGHT)) is None:
            return weight in examples or len(set(roster.weights)) == 1
        return bool(weight == first["weight"] or (first["was_given"] and weight == examples[0]))

    def before_upload(self, roster: Roster) -> None:
        """Stores the next variate, to which the site adds exactly what its words stand for."""
        start, weight, examples = self._start, self._weight(roster), self._rules.examples
        if examples is not None and (self._folder.recall(_WEIGHT) or {}).get("weight") != weight:
            self._folder.remember(_WEIGHT, {"weight": weight, "was_given": weight in examples})
        if not start.c or any(each.restarts_variates for each in roster.statements):
            return
        sizes, first = [c.size for c in start.c.values()], len(self._places)
        weighted = start.variate.weighted.copy() if start.variate else np.empty(sum(sizes))
        owns = np.split(weighted, list(accumulate(sizes[:-1])))
        numbers = self._corrected if roster.sends_steps_alone else range(first, first + len(sizes))
        words = self.words(roster, numbers)
        for (name, c), own, number in zip(start.c.items(), owns, numbers, strict=True):
            if start.variate is None:
                np.multiply(start.c_i[name].reshape(-1), weight, out=own, dtype=FLOAT64)
            scale = roster.scales[number] / (-roster.rates[number] if number < first else 1)
            for part in slices(c.size):
                own[part] += from_words(next(words), scale, roster.bits[number])
                own[part] -= np.multiply(c.reshape(-1)[part], weight, dtype=FLOAT64)
        variate = Variate(
            weighted,
            weight,
            self._round + 1,
            roster.members,
            roster.digest.hex(),
            self._has_gradient,
            start.given.initial_variates.hex(),
        )
        self._folder.save(self.statement.exchange_key, variate)

    def _values(self, roster: Roster, number: int) -> Array:
        place = number - len(self._places)
        if place < 0 or not (roster.follows[place] and self.statement.skews[place]):
            return self.arrays[number]
        step, rate = (
            self.arrays[self._corrected[place]],
            self.statement.rates[self._corrected[place]],
        )
        return np.divide(step, -rate, dtype=FLOAT64) if rate else np.zeros(step.size)

    def _weight(self, roster: Roster) -> int:
        return roster.weights[roster.members.index(self.statement.member)]


def _is_far(largest_step: float, x: Array) -> bool:
    if x.size < _FEWEST_ELEMENTS or x.dtype not in FLOATS:
        return x.size >= _FEWEST_ELEMENTS
    rounding = float(ml_dtypes.finfo(x.dtype).eps)  # type: ignore[no-untyped-call]
    return largest_step > _FEWEST_ROUNDINGS * rounding * magnitude(x.reshape(-1)[:4096])
