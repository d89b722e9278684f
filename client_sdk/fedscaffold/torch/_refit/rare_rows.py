"""Keeps a refit from showing the few rows that have a rare feature or a rare class.

The Gram matrix and the gradient each have a part for every feature, and the gradient has one for
every class. Such a part is a sum over just the rows that have that feature or class.
"""

import math

import numpy as np
import torch

from fedscaffold._contract.checks import listed
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold._contract.records import Totals
from fedscaffold._contract.sums import Shapes
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.isolated_rows import (
    OUTLIER_SUMS,
    have_outliers,
    outlier_sums,
    own_relations,
)
from fedscaffold._site.summed_rows import VALUE_COUNTS, ValueCounts, are_few, join_totals

_TARGET_COUNTS = "target_counts"
_OUTLIERS, _TARGET_OUTLIERS, _BREACHES = "outliers", "target_outliers", "breaches"
_HIDDEN = "hidden"
"""For each feature, the sites that give noise in place of its products with the others."""
_NOISE_BITS = 16


def sum_shapes(layer: torch.nn.Linear) -> Shapes:
    size = layer.in_features
    counts = {
        VALUE_COUNTS: ValueCounts.shape(size),
        _TARGET_COUNTS: ValueCounts.shape(layer.out_features),
    }
    outliers = {
        _OUTLIERS: (OUTLIER_SUMS, size),
        _TARGET_OUTLIERS: (OUTLIER_SUMS, layer.out_features),
    }
    by_feature = dict.fromkeys(("feature_sum", _BREACHES, _HIDDEN), (size,))
    return {"gram": (size, size), **by_feature, **counts, **outliers}


def join_without_rare_rows(
    client: Client, features: torch.Tensor, targets: torch.Tensor, outputs: int, rows_hash: int
) -> Totals:
    """Gives the site's sums, and then levels in place the features that single out a few rows."""
    least, values = client.policy.min_cell, features.numpy()
    own, outliers = ValueCounts.of(values), outlier_sums(values, least)
    is_related, breaches = own_relations(values, least)
    isolating = is_related | have_outliers(outliers, least)
    sums = _sums(values, are_few(own.unusual, least) | are_few(own.nonzero, least), isolating)
    sums |= {_OUTLIERS: outliers, _BREACHES: breaches}
    sums[_TARGET_OUTLIERS] = np.zeros((OUTLIER_SUMS, outputs))
    if targets.shape[1] == outputs:  # class numbers have none
        sums[_TARGET_OUTLIERS] = outlier_sums(targets.double().numpy(), least)
    sums |= {
        VALUE_COUNTS: np.array(own),
        _TARGET_COUNTS: np.array(_target_counts(targets, outputs)),
    }
    totals, outlet = join_totals(client, sums, len(values), rows_hash), parts_of(client).outlet
    if client.name not in totals.members:
        return totals
    if (few := are_few(ValueCounts(*totals.sums[_TARGET_COUNTS]).unusual, least)).any():
        outlet.refuse(
            "min_cell",
            "too few of the pooled rows are in a class, or differ from the rest in a target",
            f"; merge or drop the rows of output {listed(np.flatnonzero(few).tolist())}",
        )
    if (far := have_outliers(totals.sums[_TARGET_OUTLIERS], least)).any():
        outlet.refuse(
            "min_cell",
            "a few outlying values make nearly all the spread of the target of output "
            f"{listed(np.flatnonzero(far).tolist())}; drop those rows, or cap the values",
        )
    rare = are_few(ValueCounts(*totals.sums[VALUE_COUNTS]).unusual, least)
    rare |= are_few(totals.sums[_BREACHES], least) | have_outliers(totals.sums[_OUTLIERS], least)
    if rare.any():
        values[:, rare] = totals.sums["feature_sum"][rare] / totals.examples
        outlet.withhold(
            "min_cell", "the refit leaves out features that few rows have or stand out in"
        )
    return totals


def pooled_gram(totals: Totals) -> tuple[Array, bool]:
    """The matrix, with the bias last, and whether it is whole. A hidden entry is no correlation."""
    gram, feature_sum = totals.sums["gram"], np.append(totals.sums["feature_sum"], totals.examples)
    result = np.outer(feature_sum, feature_sum) / totals.examples
    np.copyto(result[:-1, :-1], gram, where=~(is_noise := _pairs(totals.sums[_HIDDEN] > 0.5)))
    return result, not is_noise.any()


def _sums(values: Array, rare: Array, isolating: Array) -> Tensors:
    """The site's sums without its `rare` features, whose lack only slows the search.

    It also lacks the products of those that are `isolating` a few of the site's rows.
    """
    hidden, levelled = rare | isolating, _levelled(values[:, rare])
    feature_sum, products = np.zeros(len(rare)), np.zeros((len(rare), len(rare)))
    for start in range(0, len(values), 4096):
        rows = values[start : start + 4096].astype(np.float64)
        rows[:, rare] = levelled[start : start + 4096]
        products += rows.T @ rows
        feature_sum += rows.sum(0)
    if (is_noise := _pairs(hidden)).any():
        # The gradients show the whole of an entry, so without noise the total's lack of this site's
        # part would give that part away. The noise's size is too coarse to show a value.
        largest = max(products.max(), float(np.abs(values[:, hidden]).max()) ** 2 * len(values))
        bits = (math.frexp(largest)[1] // _NOISE_BITS + 2) * _NOISE_BITS
        products[is_noise] = np.random.default_rng().normal(0, 2.0**bits, is_noise.sum())
    return {"feature_sum": feature_sum, "gram": products, _HIDDEN: hidden * 1.0}


def _pairs(features: Array) -> Array:
    """The entries for one of those features with any other."""
    return np.asarray((features | features[:, None]) & ~np.eye(len(features), dtype=bool))


def _levelled(columns: Array) -> Array:
    """Fills each column with its commonest value, if any value repeats."""
    for column in columns.T:
        found, repeats = np.unique(column, return_counts=True)
        if repeats.max() > 1:
            column[:] = found[repeats.argmax()]
    return columns


def _target_counts(targets: torch.Tensor, outputs: int) -> ValueCounts:
    """The targets' counts. Class numbers count as a column of zeros and ones for each class."""
    values = targets.double().numpy()
    if values.shape[1] == outputs:
        return ValueCounts.of(values)
    sizes = np.histogram(values, np.arange(outputs + 1))[0]
    return ValueCounts(len(values) - sizes, sizes, 0 * sizes, 0 * sizes)
