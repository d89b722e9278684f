"""A site's part in one sum, as the arrays that it masks: its sums, or its update and variate."""

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fedscaffold._contract import equations
from fedscaffold._contract.checks import quoted
from fedscaffold._contract.compression import slices
from fedscaffold._contract.encoding import Encoding
from fedscaffold._contract.equations import magnitude, squared_norm
from fedscaffold._contract.manifest import FLOAT32, FLOAT64, Array, Manifest, Tensors
from fedscaffold._contract.scores import CONFUSION, SCORE_COUNTS
from fedscaffold._contract.words import Roster, bound_of, from_words, to_words
from fedscaffold._site.aggregation.masked.folder import JobFolder, Variate
from fedscaffold.errors import InvalidUpdate
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2

# For each width of word: the bound that a site's sums show, unless they are larger. With 1,000
# sites the scale then stays at 1 or less, so that whole numbers add up exactly.
_LEAST_BOUNDS = {32: 20, 64: 40, 128: 32}
_BOUND_STEP = 16
_LARGEST_VARIATE = {FLOAT32: 8e37, FLOAT64: 1e100}


class Pieces:
    """The arrays of a sum, with what the site says of them and the checks that they need."""

    def __init__(self) -> None:
        self.statement = masking_pb2.Statement()
        self.arrays: list[Array] = []
        # From the system: sites that share a seed would round alike, and errors would add up.
        self._seed = secrets.randbits(128)

    def add(self, array: Array, bound: int, bits: int) -> None:
        self.arrays.append(array.reshape(-1))
        self.statement.bounds.append(bound)
        self.statement.bits.append(bits)

    def fault(self, roster: Roster) -> str:
        """Why the site must not mask these in that roster, if it must not."""
        return "" if max(roster.weights) == 1 else "its roster weighs a sum that has no weights"

    def before_upload(self, roster: Roster) -> None:
        """Stores what the site needs if the sum counts."""

    def before_reveal(self, roster: Roster) -> None:
        """Stores what the site must remember once the service can read the sum."""

    def words(self, roster: Roster, number: int) -> Iterator[Array]:
        """One piece's words, in `slices`. They are the same each time."""
        values, bits = self.arrays[number], roster.bits[number]
        factor = self._weight(roster) * self._share(roster, number) / roster.scales[number]
        random = np.random.default_rng([self._seed, number]) if bits == 16 else None
        return (to_words(values[part], factor, bits, random) for part in slices(values.size))

    def _weight(self, roster: Roster) -> int:
        return roster.weights[roster.members.index(self.statement.member)]

    def _share(self, roster: Roster, number: int) -> float:
        return 1.0


class Sums(Pieces):
    """Sums of either kind. Their bounds are so coarse that they show no usual value."""

    def __init__(self, sums: Tensors) -> None:
        super().__init__()
        for name, array in sums.items():
            bound, bits = bound_of(magnitude(array)), 128
            # By name, since a width that went by the values would show that a site's are zero.
            narrow = 32 if name in (SCORE_COUNTS, CONFUSION) else 64 * name.startswith("moments.")
            if narrow and bound <= _LEAST_BOUNDS[narrow] and (array == np.rint(array)).all():
                bits = narrow
            coarse = math.ceil(bound / _BOUND_STEP) * _BOUND_STEP
            least = _LEAST_BOUNDS[bits]
            self.add(array.copy(), least if bound <= least else coarse, bits)


class EnrollmentSums(Sums):
    """Two totals of the same sums over different sites would show what lies between them."""

    def __init__(self, sums: Tensors, folder: JobFolder) -> None:
        super().__init__(sums)
        self._folder = folder

    def fault(self, roster: Roster) -> str:
        if self._folder.summed_with not in ([], roster.members):
            return "it has already added up its sums with other sites than the roster's"
        return super().fault(roster)

    def before_reveal(self, roster: Roster) -> None:
        self._folder.note_summed_with(roster.members)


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
    weights: set[int] | None
    """Those that it accepts for itself, or None for any."""


class UpdatePieces(Pieces):
    """An update's steps, and the mean corrected gradients from which the variates follow."""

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
        self._trained: list[bool] = []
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
        if self._untrained:
            self.statement.untrained = bytes(name in self._untrained for name in names)
        if start.variate is not None:
            self.statement.counted_round = start.variate.counted_round
            drifts = (squared_norm(c - start.c_i[name]) for name, c in start.c.items())
            self.norms.drift = math.sqrt(sum(drifts))

    def _add_steps(self, arrays: Sequence[Array]) -> dict[str, float]:
        """Returns each tensor's squared norm."""
        squares = {}
        for spec, y in zip(self._manifest.uploaded, arrays, strict=False):
            x, bits = self._start.x[spec.name], 64
            if spec.kind == "trainable":
                step = equations.step_between(x, y)
                bits = 16 if self._start.is_compressed else 8 * step.itemsize
            else:
                step = np.array(y, FLOAT64)
                if spec.dtype != FLOAT64:  # in which the difference itself would be rounded
                    step -= x.astype(FLOAT64)
            squares[spec.name] = squared_norm(step)
            if not math.isfinite(squares[spec.name]):
                problem = "has moved too far" if np.isfinite(y).all() else "holds NaN or infinity"
                raise InvalidUpdate(f"tensor {quoted(spec.name)} {problem}")
            if spec.name in self._untrained and step.any():
                raise InvalidUpdate(f"tensor {quoted(spec.name)} is untrained, but has changed")
            self.add(step, bound_of(magnitude(step)), bits)
        return squares

    def _add_gradients(
        self, lr_sums: dict[str, float], variates: Tensors, squares: dict[str, float]
    ) -> float:
        """Returns the squared norm of the mean raw gradient."""
        start, statement, raw_squares = self._start, self.statement, 0.0
        had_trained = start.variate.trained if start.variate else [False] * len(start.c)
        for (name, c), was_trained in zip(start.c.items(), had_trained, strict=True):
            correction, rate = np.subtract(c, start.c_i[name], dtype=FLOAT64).reshape(-1), 0.0
            if name in self._untrained:
                # It must stop pulling on the tensor, and taking its own variate out would show it.
                statement.restarts_variates |= was_trained
                m = np.zeros(c.size) if was_trained else c.reshape(-1) + correction
            elif lr_sums:
                rate = lr_sums[name]
                m = np.divide(self.arrays[self._places[name]], -rate, dtype=FLOAT64)
            else:
                m = variates[name].reshape(-1) + correction
                length = math.sqrt(squared_norm(m))
                rate = min(math.sqrt(squares[name]) / length, 1e300) if length else 0.0
            if not (largest := magnitude(m)) <= _LARGEST_VARIATE[c.dtype]:
                raise InvalidUpdate(
                    f"the variate of tensor {quoted(name)} is NaN, infinite or too large"
                )
            raw_squares += squared_norm(m - correction)
            self._trained.append(name not in self._untrained)
            statement.rates.append(0.0 if self._rules.only_with else rate)
            self.add(m, bound_of(largest), 8 * c.itemsize)
        statement.variates_follow = bool(lr_sums) and all(statement.rates)
        return raw_squares

    def fault(self, roster: Roster) -> str:
        rules, last, weight = self._rules, self._start.variate, self._weight(roster)
        if rules.only_with and roster.members != list(rules.only_with):
            return "its roster is not that of the totals"
        if last is not None:
            if self._round < last.counted_round or weight != last.weight:
                return "its round or its weight does not fit the variate that this site has"
            peers = (each for each in roster.statements if each.member in last.roster)
            if any(each.counted_round < last.counted_round for each in peers):
                return "its sites were told different things about which rounds have counted"
        elif rules.weights and weight not in rules.weights and len(set(roster.weights)) > 1:
            return f"it weighs this site by {weight}; if that is right, give Client(examples=)"
        return roster.exposed_tensor(dict(enumerate(s.name for s in self._manifest.trainable)))

    def before_upload(self, roster: Roster) -> None:
        """Stores the next variate, to which the site adds exactly what its words stand for."""
        start, weight = self._start, self._weight(roster)
        if not start.c:
            return
        sizes = [c.size for c in start.c.values()]
        weighted = start.variate.weighted.copy() if start.variate else np.empty(sum(sizes))
        owns = np.split(weighted, list(accumulate(sizes[:-1])))
        for place, ((name, c), own) in enumerate(zip(start.c.items(), owns, strict=True)):
            if start.variate is None:
                np.multiply(start.c_i[name].reshape(-1), weight, out=own, dtype=FLOAT64)
            number, factor = len(self._places) + place, 1.0
            if roster.variates_follow:
                number, factor = self._places[name], -1 / roster.rates[place]
            for part, words in zip(slices(c.size), self.words(roster, number), strict=True):
                own[part] += from_words(words, factor * roster.scales[number], roster.bits[number])
                own[part] -= np.multiply(c.reshape(-1)[part], weight, dtype=FLOAT64)
        initial = start.given.initial_variates.hex()
        variate = Variate(weighted, weight, self._round + 1, roster.members, self._trained, initial)
        self._folder.save(self.statement.exchange_key, variate)

    def _share(self, roster: Roster, number: int) -> float:
        """`rho`, for a variate's piece."""
        place = number - len(self._places)
        if place < 0 or not self._trained[place] or not roster.rates[place]:
            return 1.0
        return self.statement.rates[place] / roster.rates[place]
