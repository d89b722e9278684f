"""A site's part in one sum, as the arrays that it masks. An update's are in update.py."""

import math
import secrets
from collections.abc import Iterable, Iterator

import numpy as np

from fedscaffold._contract.compression import slices
from fedscaffold._contract.equations import magnitude
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.scores import CONFUSION, SCORE_COUNTS
from fedscaffold._contract.words import Roster, bound_of, to_words
from fedscaffold._site.aggregation.masked.folder import JobFolder
from fedscaffold.v1 import masking_pb2

# For each width of word: the bound that a site's sums show, unless they are larger. With 1,000
# sites the scale then stays at 1 or less, so that whole numbers add up exactly.
_LEAST_BOUNDS = {32: 20, 64: 40, 128: 32}
_BOUND_STEP = 16

SUMMED_WITH = "summed-with"


class Pieces:
    """The arrays of a sum, with what the site says of them and the checks that they need."""

    may_be_offered_again = False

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

    def words(self, roster: Roster, numbers: Iterable[int]) -> Iterator[Array]:
        """Those pieces' words, in `slices`. They are the same each time."""
        factors = roster.factors(self.statement.member)
        for number in numbers:
            values, bits = self._values(roster, number), roster.bits[number]
            factor = float(factors[number]) / roster.scales[number]
            random = np.random.default_rng([self._seed, number]) if bits == 16 else None
            yield from (
                to_words(values[part], factor, bits, random) for part in slices(values.size)
            )

    def _values(self, roster: Roster, number: int) -> Array:
        return self.arrays[number]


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

    may_be_offered_again = True

    def __init__(self, sums: Tensors, folder: JobFolder) -> None:
        super().__init__(sums)
        self._folder = folder

    def fault(self, roster: Roster) -> str:
        if self._folder.recall(SUMMED_WITH) not in (None, roster.members):
            return "it has already added up its sums with other sites than the roster's"
        return super().fault(roster)

    def before_reveal(self, roster: Roster) -> None:
        self._folder.remember(SUMMED_WITH, roster.members)
