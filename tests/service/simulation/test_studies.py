"""Studies in the simulator, against scikit-learn on the pooled rows and on each site's own."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedscaffold.sklearn
from fedscaffold_service.simulation import simulate


def hospital(seed, rows, share_ill):
    random = np.random.default_rng(seed)
    y = (random.random(rows + 40) < share_ill).astype(int)
    X = pd.DataFrame(random.normal(y[:, None], 1, (rows + 40, 2)), columns=["a", "b"])
    return X[:rows], y[:rows], X[rows:], y[rows:]


def site(client, data):
    fedscaffold.sklearn.train(client, *data[:2], test=data[2:])


def loss(penalty, training, tested):
    model = make_pipeline(
        StandardScaler(), LogisticRegression(C=penalty, solver="newton-cg", tol=1e-12)
    )
    model.fit(
        pd.concat([each[0] for each in training]), np.concatenate([y for _, y, *_ in training])
    )
    return pytest.approx(log_loss(tested[3], model.predict_proba(tested[2]), labels=[0, 1]))


@pytest.mark.slow
def test_each_site_sees_the_studys_result_beside_its_own(tmp_path):
    sites = {
        "north": hospital(0, 99, 0.5),
        "south": hospital(1, 30, 0.3),
        "east": hospital(2, 20, 1),
    }
    found = simulate(
        LogisticRegression(),
        site,
        sites,
        {"usual": {}, "strong": {"estimator": LogisticRegression(C=0.01)}},
        evaluate=lambda pipeline: {"slope": pipeline[-1].coef_[0, 0]},
        features=["a", "b"],
        seeds=1,
        progress=False,
    )
    usual, strong, pooled, local = found.runs
    for name, data in sites.items():
        assert usual.sites[name]["sites/loss"] == loss(1, sites.values(), data)
        assert strong.sites[name]["sites/loss"] == loss(0.01, sites.values(), data)
    for name in "north", "south":
        assert local.sites[name]["sites/loss"] == loss(1, [sites[name]], sites[name])
    assert pooled.results["last"]["slope"] == pytest.approx(usual.results["last"]["slope"])
    (east,) = [row for row in found.by_site() if (row["site"], row["metric"]) == ("east", "slope")]
    assert (list(east), east["local"]) == (["site", "metric", "usual", "strong", "local"], "")
    assert "north  sites/loss" in str(found)
    assert "'east' has no model" in str(found)
    found.save(tmp_path / "page.html")
    assert "At each site" in (tmp_path / "page.html").read_text()
