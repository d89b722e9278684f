"""One quantity by round, overall and for each site, thinned to what a chart can show.

Thinning cuts the rounds into stretches of a power of two. So a new round changes only the end of
a line, until the job has doubled in length.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from fedscaffold_service.report.charts import Points
from fedscaffold_service.report.metrics import Result

_MOST_STRETCHES = 256
_POINTS_OF_A_CROWD = 6000


class SiteNumbers(dict[str, int]):
    """Numbers each name at its first use."""

    def __missing__(self, name: str) -> int:
        self[name] = len(self)
        return self[name]

    def of(self, names: Iterable[str]) -> NDArray[np.int32]:
        return np.fromiter(map(self.__getitem__, names), np.int32)


class Series:
    """One quantity by round, overall and for each site. A site's value takes 12 bytes."""

    def __init__(self, numbers: SiteNumbers) -> None:
        self.overall: dict[int, Sequence[Result]] = {}
        self._numbers = numbers
        self._by_round: dict[int, tuple[NDArray[np.int32], NDArray[np.float64]]] = {}

    def set(self, round: int, overall: Sequence[Result], sites: Mapping[str, float | None]) -> None:
        if overall:
            self.overall[round] = overall
        if given := {name: value for name, value in sites.items() if value is not None}:
            self._by_round[round] = self._numbers.of(given), np.fromiter(given.values(), float)

    def at(self, round: int) -> dict[str, float]:
        """Each site's value in that round."""
        names, (sites, values) = list(self._numbers), self._by_round.get(round, ((), ()))
        return {names[site]: float(value) for site, value in zip(sites, values, strict=True)}

    def latest_of_sites(self, without: Container[int] = ()) -> dict[str, tuple[int, float]]:
        """Each site's last round, and its value there."""
        rounds, values = np.full(len(self._numbers), -1), np.zeros(len(self._numbers))
        for round in sorted(each for each in self._by_round if each not in without):
            sites, row = self._by_round[round]
            rounds[sites], values[sites] = round, row
        latest = zip(self._numbers, rounds.tolist(), values.tolist(), strict=True)
        return {name: (round, value) for name, round, value in latest if round >= 0}

    def of_sites(self, names: Sequence[str]) -> dict[str, Points]:
        """Each one's last value in each stretch. The more names, the longer the stretches."""
        if not (names and self._by_round):
            return {}
        last = max(self._by_round)
        length = _stretch(last, min(_MOST_STRETCHES, max(_POINTS_OF_A_CROWD // len(names), 16)))
        wanted = self._numbers.of(names)
        columns = np.full(len(self._numbers), len(names))  # the spare column takes the others
        columns[wanted] = np.arange(len(names))
        shape = last // length + 1, len(names) + 1
        rounds, values = np.full(shape, -1), np.zeros(shape)
        for round in sorted(self._by_round):
            sites, row = self._by_round[round]
            places = columns.take(sites)
            rounds[round // length][places], values[round // length][places] = round, row
        return {
            name: {round: value for round, value in zip(xs, ys, strict=True) if round >= 0}
            for name, xs, ys in zip(names, rounds.T.tolist(), values.T.tolist(), strict=False)
        }


def thinned(points: Points) -> Points:
    """The lowest and highest point of each stretch, so that no spike is lost, and both ends."""
    if not (rounds := sorted(points)):
        return {}
    length = _stretch(rounds[-1], _MOST_STRETCHES)
    kept = {rounds[0], rounds[-1]}
    for _, group in groupby(rounds, lambda round: round // length):
        stretch = list(group)
        kept |= {min(stretch, key=points.__getitem__), max(stretch, key=points.__getitem__)}
    return {round: points[round] for round in sorted(kept)}


def _stretch(last_round: int, most: int) -> int:
    return 1 << (last_round // most).bit_length()
