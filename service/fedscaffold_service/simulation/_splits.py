"""Shares one data set out over sites, and pools the shares again."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedscaffold import InvalidRequest
from fedscaffold._contract.checks import listed, positive_number, quoted, whole_number
from fedscaffold._contract.manifest import Array

_DRAWS = 1000
# More distinct numbers than this are a quantity, unless they are integers that each repeat.
_MOST_LABELS, _FEWEST_REPEATS, _DECILES = 20, 4, 10
_MOST_COLUMNS = _MOST_CHANNELS = 4


def split_evenly(data: Any, sites: int, *, seed: int = 0) -> list[Any]:
    """Random shares of equal size.

    `data` is an array, a tensor, a DataFrame, a PyTorch or Hugging Face data set, or a tuple of
    those with the same rows. Each share is of the same kind.
    """
    rows = np.random.default_rng(seed).permutation(count_rows(data))
    return _shares(data, np.array_split(rows, whole_number(sites, "sites", 1)))


def split_by_label(
    data: Any, labels: Any, sites: int, *, per_site: int | None = None, seed: int = 0
) -> list[Any]:
    """Gives each site `per_site` labels: by default, the fewest that leave none out.

    `labels` has a value for each row, or names a column. A label's rows are shared out evenly. A
    continuous outcome is cut into a range of equal size for each site.
    """
    random, sites = np.random.default_rng(seed), whole_number(sites, "sites", 1)
    groups = _labelled(data, labels, sites)
    least = math.ceil(len(groups) / sites)
    per_site = whole_number(least if per_site is None else per_site, "per_site", least, len(groups))
    holders: list[list[int]] = [[] for _ in groups]
    for site in range(sites):
        for offset in range(per_site):
            holders[(site * least + offset) % len(groups)].append(site)
    pieces: list[list[Array]] = [[] for _ in range(sites)]
    for group, owners in zip(random.permutation(len(groups)), holders, strict=True):
        rows = np.array_split(random.permutation(groups[group]), len(owners))
        for site, piece in zip(owners, rows, strict=True):
            pieces[site].append(piece)
    return _shares(data, [random.permutation(np.concatenate(each)) for each in pieces])


def split_by_dirichlet(
    data: Any, labels: Any, sites: int, *, alpha: float, seed: int = 0
) -> list[Any]:
    """Shares each label out in proportions drawn from Dirichlet(`alpha`); 0.1 is very uneven.

    A continuous outcome is cut into deciles. It draws again until every site has a row.
    """
    random, sites = np.random.default_rng(seed), whole_number(sites, "sites", 1)
    alphas = np.full(sites, positive_number(alpha, "alpha"))
    groups = [random.permutation(rows) for rows in _labelled(data, labels, _DECILES)]
    for _ in range(_DRAWS):
        counts = [random.multinomial(len(rows), random.dirichlet(alphas)) for rows in groups]
        if np.sum(counts, axis=0).all():
            cut = [np.split(r, np.cumsum(n)[:-1]) for r, n in zip(groups, counts, strict=True)]
            shares = [np.concatenate(pieces) for pieces in zip(*cut, strict=True)]
            return _shares(data, [random.permutation(rows) for rows in shares])
    raise InvalidRequest(f"{_DRAWS} draws all left a site empty; raise alpha, or use fewer sites")


def split_by_column(data: Any, column: Any) -> dict[str, Any]:
    """A site for each value, by name. `column` names a column, or has a value for each row."""
    return {name: _take(data, rows) for name, rows in _groups(_values(data, column)).items()}


def count_rows(data: Any) -> int:
    if isinstance(data, tuple):
        if len(counts := set(map(count_rows, data))) != 1:
            raise InvalidRequest(f"the parts of the data have different lengths: {sorted(counts)}")
        return counts.pop()
    if isinstance(data, str | Mapping) or not hasattr(data, "__len__"):
        raise _unknown_kind(data)
    if isinstance(data, list) and _holds_columns(data):
        raise InvalidRequest(
            f"a list holds rows, but these {len(data)} look like inputs and labels; "
            "give them as a tuple, (x, y)"
        )
    return int(data.shape[0]) if hasattr(data, "tocsr") else len(data)


def pooled(shares: Sequence[Any], seed: int) -> Any:
    """Shuffled, for a site function that takes its rows in order.

    A tuple's parts of one length stay in step, so it may hold both training and test rows.
    """
    if isinstance(shares[0], tuple):
        return tuple(pooled(parts, seed) for parts in zip(*shares, strict=True))
    rows = np.random.default_rng(seed).permutation(sum(map(count_rows, shares)))
    return _take(_joined(shares), rows)


def _holds_columns(parts: list[Any]) -> bool:
    """A few arrays of one length, which are not alike as rows would be, and are no pictures."""
    if len(parts) > _MOST_COLUMNS or not all(getattr(part, "shape", ()) for part in parts):
        return False
    kinds = {(part.shape, str(getattr(part, "dtype", ""))) for part in parts}
    lengths = {part.shape[0] for part in parts}
    return len(kinds) > 1 and len(lengths) == 1 and min(lengths) > _MOST_CHANNELS


def _labelled(data: Any, labels: Any, ranges: int) -> list[Array]:
    """The rows of each label, or of each of that many ranges of a continuous outcome."""
    groups = [*_groups(found := _values(data, labels)).values()]
    are_classes = found.dtype.kind != "f" and len(found) >= _FEWEST_REPEATS * len(groups)
    if found.dtype.kind not in "fiu" or are_classes or len(groups) <= _MOST_LABELS:
        return groups
    return np.array_split(np.concatenate(groups), ranges)


def _values(data: Any, values: Any) -> Array:
    if isinstance(values, str):
        table = data[0] if isinstance(data, tuple) else data
        columns = list(getattr(table, "column_names", getattr(table, "columns", ())))
        if values not in columns:
            raise InvalidRequest(
                f"the data has no column {quoted(values)}; "
                + (f"it has {listed(columns)}" if columns else "give a value for each row instead")
            )
        values = table[values]
    found = np.asarray(values.detach().cpu() if hasattr(values, "is_cuda") else values)
    if found.shape != (count_rows(data),) or not found.size:
        raise InvalidRequest(
            f"{count_rows(data)} rows need one value each to be split by, not shape {found.shape}"
        )
    return found


def _groups(found: Array) -> dict[str, Array]:
    """The rows that have each value, in the values' order."""
    texts = found.astype(str) if found.dtype == object else found
    distinct, codes = np.unique(texts, return_inverse=True)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for rows in groups:
        value = found[rows[0]]
        if not isinstance(value, str) and str(value) in ("nan", "None", "<NA>", "NaT"):
            raise InvalidRequest(f"row {rows[0]} has no value to be split by")
    return dict(zip(map(str, distinct), groups, strict=True))


def _shares(data: Any, rows_of_sites: Sequence[Array]) -> list[Any]:
    if not all(map(len, rows_of_sites)):
        raise InvalidRequest(f"too few rows for {len(rows_of_sites)} sites: one would have none")
    return [_take(data, rows) for rows in rows_of_sites]


def _take(data: Any, rows: Array) -> Any:
    if isinstance(data, tuple):
        return tuple(_take(part, rows) for part in data)
    if isinstance(data, list):
        return [data[row] for row in rows]
    if hasattr(data, "iloc"):
        return data.iloc[rows]
    if hasattr(data, "column_names"):  # Hugging Face's
        return data.select(rows)
    if hasattr(data, "shape"):
        return data[rows]
    datasets = _datasets_of_torch(data)
    if type(data) is datasets.TensorDataset:
        return datasets.TensorDataset(*_take(data.tensors, rows))
    return datasets.Subset(data, rows.tolist())


def _joined(shares: Sequence[Any]) -> Any:
    first = shares[0]
    if isinstance(first, tuple):
        return tuple(map(_joined, zip(*shares, strict=True)))
    if isinstance(first, list):
        return [row for share in shares for row in share]
    if hasattr(first, "iloc"):
        return sys.modules["pandas"].concat(shares)
    if hasattr(first, "column_names"):
        return sys.modules["datasets"].concatenate_datasets(list(shares))
    if hasattr(first, "tocsr"):
        return sys.modules["scipy.sparse"].vstack(shares, format="csr")
    if isinstance(first, np.ndarray):
        return np.concatenate(shares)
    if (torch := sys.modules.get("torch")) and torch.is_tensor(first):
        return torch.cat(list(shares))
    datasets = _datasets_of_torch(first)
    if all(type(share) is datasets.TensorDataset for share in shares):
        return datasets.TensorDataset(*_joined([share.tensors for share in shares]))
    return datasets.ConcatDataset(shares)


def _datasets_of_torch(data: Any) -> Any:
    datasets = sys.modules.get("torch.utils.data")
    if datasets is None or not isinstance(data, datasets.Dataset):
        raise _unknown_kind(data)
    return datasets


def _unknown_kind(data: Any) -> InvalidRequest:
    return InvalidRequest(
        f"the rows of a {type(data).__name__} cannot be counted, split or pooled; give an array, "
        "a tensor, a DataFrame, a list, a data set or a tuple of those"
    )
