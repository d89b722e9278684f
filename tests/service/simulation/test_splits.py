import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.utils.data import Dataset, TensorDataset

from fedscaffold import InvalidRequest
from fedscaffold_service.simulation import (
    split_by_column,
    split_by_dirichlet,
    split_by_label,
    split_evenly,
)
from fedscaffold_service.simulation._splits import pooled

ROWS = np.arange(600)
LABELS = ROWS % 6


class Numbers(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return range(len(ROWS))[row]


KINDS = {
    "array": (ROWS, list),
    "tuple": ((LABELS, ROWS), lambda share: list(share[1])),
    "frame": (pd.DataFrame({"row": ROWS}, index=ROWS[::-1]), lambda share: list(share["row"])),
    "tensors": (TensorDataset(torch.tensor(ROWS)), lambda share: share.tensors[0].tolist()),
    "data set": (Numbers(), lambda share: [share[row] for row in range(len(share))]),
}
SPLITS = {
    "evenly": lambda data, seed: split_evenly(data, 7, seed=seed),
    "label": lambda data, seed: split_by_label(data, LABELS, 4, per_site=3, seed=seed),
    "dirichlet": lambda data, seed: split_by_dirichlet(data, LABELS, 5, alpha=0.1, seed=seed),
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize(("data", "rows_of"), KINDS.values(), ids=KINDS)
def test_every_row_goes_to_one_site_as_the_seed_decides(split, data, rows_of):
    first, again, other = ([*map(rows_of, split(data, seed))] for seed in (1, 1, 2))
    assert sorted(row for share in first for row in share) == list(ROWS)
    assert first == again != other
    assert sorted(rows_of(pooled(split(data, 1), 0))) == list(ROWS)


@pytest.mark.parametrize(("sites", "per_site", "held"), [(6, None, 1), (3, None, 2), (6, 2, 2)])
def test_a_site_holds_as_many_labels_as_asked(sites, per_site, held):
    shares = split_by_label(LABELS, LABELS, sites, per_site=per_site)
    assert [(len(set(share)), len(share)) for share in shares] == [(held, 600 // sites)] * sites


@pytest.mark.parametrize("alpha", [0.1, 10])
def test_a_labels_proportions_vary_as_dirichlets_do(alpha):
    labels = np.arange(200_000) % 400
    shares = split_by_dirichlet(labels, labels, 4, alpha=alpha)
    proportions = np.array([np.bincount(share, minlength=400) for share in shares]) / 500
    assert proportions.var() == pytest.approx(3 / 16 / (4 * alpha + 1), rel=0.15)


def test_a_column_names_the_sites():
    table = pd.DataFrame({"hospital": ["Zürich", "Bern", "Zürich"], "age": [50, 60, 70]})
    shares = split_by_column((table, table["age"].to_numpy()), "hospital")
    assert {name: list(ages) for name, (_, ages) in shares.items()} == {
        "Bern": [60],
        "Zürich": [50, 70],
    }


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda: split_evenly(ROWS[:2], 3), "one would have none"),
        (lambda: split_evenly((ROWS, ROWS[:5]), 2), "different lengths"),
        (lambda: split_by_label(ROWS, np.eye(6)[LABELS], 2), "one value each"),
        (lambda: split_by_label(ROWS, LABELS, 2, per_site=2), "per_site"),
        (lambda: split_by_dirichlet(ROWS[:3], LABELS[:3], 9, alpha=1), "left a site empty"),
        (lambda: split_by_column(pd.DataFrame({"Site": [1]}), "site"), "it has 'Site'"),
        (lambda: split_by_column(pd.DataFrame({"site": ["a", None]}), "site"), "row 1 has no"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(split, message):
    with pytest.raises(InvalidRequest, match=message):
        split()


@pytest.mark.parametrize("inputs", [np.ones(600), np.ones((600, 4))])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None]])
def test_inputs_and_labels_in_a_list_are_not_taken_for_two_rows(inputs, labels):
    with pytest.raises(InvalidRequest, match="as a tuple"):
        split_evenly([inputs, labels], 2)


@pytest.mark.parametrize(
    "pictures", [[np.ones((3, 4, 4)), np.ones((3, 8, 8))], [np.eye(8), np.ones((8, 8, 3))] * 9]
)
def test_pictures_of_several_shapes_are_rows(pictures):
    assert [2 * len(share) for share in split_evenly(pictures, 2)] == [len(pictures)] * 2


def test_a_sparse_matrix_is_split_and_pooled_by_its_rows():
    shares = split_evenly((sparse.csr_matrix(ROWS[:, None]), ROWS), 3)
    for matrix, rows in [*shares, pooled(shares, seed=0)]:
        assert matrix.toarray()[:, 0].tolist() == rows.tolist()


@pytest.mark.parametrize("kind", [float, int])
def test_a_continuous_outcome_gives_the_sites_different_ranges(kind):
    outcome = np.random.default_rng(0).normal(0, 1000, 2000).astype(kind)
    shares = sorted(split_by_label(outcome, outcome, 4), key=min)
    assert [sorted(share) for share in shares] == np.sort(outcome).reshape(4, -1).tolist()
    shares = split_by_dirichlet(outcome, outcome, 4, alpha=0.1)
    assert np.std([share.mean() for share in shares]) > 300  # an even split gives about 40


def test_training_and_test_rows_of_other_lengths_are_pooled_in_step():
    shares = [(ROWS[:9], -ROWS[:9], ROWS[9:12], -ROWS[9:12])] * 2
    X, y, X_test, y_test = pooled(shares, seed=0)
    assert (sorted(X), sorted(X_test)) == (sorted([*range(9)] * 2), [9, 9, 10, 10, 11, 11])
    assert (X.tolist(), X_test.tolist()) == ((-y).tolist(), (-y_test).tolist())


@pytest.mark.slow
def test_a_hugging_face_data_set_is_split_into_data_sets():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"row": ROWS, "label": LABELS})
    for shares in split_evenly(data, 3), (by_label := split_by_label(data, "label", 3)):
        assert [(type(share), len(share)) for share in shares] == [(datasets.Dataset, 200)] * 3
        assert sorted(pooled(shares, seed=0)["row"]) == list(ROWS)
    assert [len(set(share["label"])) for share in by_label] == [2] * 3
