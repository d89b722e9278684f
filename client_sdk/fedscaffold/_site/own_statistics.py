"""A site's own normalisation statistics, and whether it ends with them or the job's mean."""

import os
from pathlib import Path

import numpy as np

from fedscaffold._contract.files import replacing
from fedscaffold._contract.manifest import Tensors
from fedscaffold.errors import CorruptData

_FILE = "statistics.npz"
_SHARED_WON = "shared statistics won"  # no statistic has this name
_UNSCORED = -1


class OwnStatistics:
    """The running means and variances that a site's last round left, before any averaging."""

    def __init__(self) -> None:
        self._arrays: Tensors = {}
        self._shared_won = [_UNSCORED, _UNSCORED]  # for the latest model, and for the average
        self._path: Path | None = None

    def keep_in(self, state_dir: str | os.PathLike[str]) -> None:
        """Saves every change there from now on. After a restart, it reads what is there."""
        path = Path(state_dir).expanduser() / _FILE
        if self._path is None and not self._arrays and path.exists():
            try:
                with path.open("rb") as file:
                    arrays = dict(np.load(file))
                latest, average = map(int, arrays.pop(_SHARED_WON))
            except PermissionError:
                raise
            except Exception as error:  # NumPy and zipfile raise a different kind for each damage
                raise CorruptData(
                    f"{path} is damaged; delete it, and the next rounds measure the statistics anew"
                ) from error
            self._arrays, self._shared_won = arrays, [latest, average]
        self._path = path

    def update(self, arrays: Tensors) -> None:
        if arrays or self._arrays:
            self._arrays = {name: array.astype(np.float64) for name, array in arrays.items()}
            self._save()

    def record_winner(self, *, average: bool, shared_won: bool) -> None:
        if self._shared_won[average] != shared_won:
            self._shared_won[average] = shared_won
            self._save()

    def differing_from(self, weights: Tensors) -> Tensors:
        """The own statistics that differ from those in `weights`, in the dtypes of `weights`."""
        fitting = {
            name: array.astype(weights[name].dtype)
            for name, array in self._arrays.items()
            if name in weights and array.shape == weights[name].shape
        }
        return {name: a for name, a in fitting.items() if not np.array_equal(a, weights[name])}

    def for_site(self, weights: Tensors, *, average: bool = False) -> Tensors:
        """The job's latest model or its average, with the statistics that serve this site."""
        own, shared_won = weights | self.differing_from(weights), self._shared_won[average]
        if shared_won == _UNSCORED:
            return own if self._inputs_are_shifted(own, weights) else weights
        return weights if shared_won else own

    def _inputs_are_shifted(self, own: Tensors, shared: Tensors) -> bool:
        """Whether the statistics differ as another scanner makes them, and not as a case mix does.

        A scanner's shift is large, or the first layer removes it. A case mix shows up to the last
        layer, and the site's own statistics would remove the very signal of its commonest class.
        """
        pairs = ((n, n.removesuffix("mean") + "var") for n in self._arrays if n.endswith("mean"))
        gaps = [_gap(own, shared, *pair) for pair in pairs if set(pair) <= shared.keys()]
        return bool(gaps) and gaps[0] > min(1.5, 2.5 * gaps[-1])

    def _save(self) -> None:
        if self._path is not None:
            content = self._arrays | {_SHARED_WON: np.array(self._shared_won)}
            with replacing(self._path, sole_writer=True) as draft, draft.open("wb") as file:
                np.savez(file, **content)  # type: ignore[arg-type]


def _gap(own: Tensors, shared: Tensors, mean: str, variance: str) -> float:
    """How far apart one layer's statistics are. A shift of one standard deviation counts as 1."""
    ours, theirs = (each[variance].astype(np.float64) + 1e-5 for each in (own, shared))
    shift = (own[mean].astype(np.float64) - shared[mean].astype(np.float64)) / np.sqrt(ours)
    return float(np.hypot(shift, 2 * np.log(ours / theirs)).mean())
