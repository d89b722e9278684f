import numpy as np
import pytest

from fedscaffold import InvalidUpdate
from fedscaffold._site.update import Update
from tests.support.federation import descending, filled, giving, returning, submit_anyway

# "large" fills blocks of its own, and shares one with "w".
MODEL = {"v": np.zeros(3), "large": np.zeros(200_000), "w": np.zeros(3)}

MEANS = {"a": 30, "b": 40, "c": 80}


@pytest.mark.parametrize("compression", [None, "int8"])
@pytest.mark.parametrize(
    ("form", "trained"),
    [
        ({"variate": {"w": np.full(3, 7.0)}}, 7),
        ({"variate_delta": {"w": np.full(3, 7.0)}}, 12),
        ({"lr_sum": 0.5}, 5 - 3 + 2),
        ({"lr_sum": {"w": 0.5}}, 5 - 3 + 2),
    ],
)
def test_untrained_tensors_keep_their_weights_and_take_c_as_their_variate(
    federate, compression, form, trained
):
    sites = federate(MODEL, compression=compression)
    sites.run_round({"a": giving("variate", 5.0), "b": giving("variate", 1.0)})
    round = sites.invite()
    submit_anyway(round, round.weights | {"w": np.full(3, -1.0)}, untrained=["v", "large"], **form)
    sites.job.close_round()
    variates, weights = sites.job.variates("a"), sites.job.weights()
    np.testing.assert_allclose(variates["w"], trained, atol=0.2 if compression else 1e-12)
    for name in "v", "large":
        np.testing.assert_allclose(variates[name], 3, atol=0.2 if compression else 0)
        np.testing.assert_array_equal(weights[name], 0)
    for name, c in sites.job.variates().items():
        np.testing.assert_allclose(c, (variates[name] + sites.job.variates("b")[name]) / 2)


@pytest.mark.parametrize(
    ("untrained", "why"),
    [(["w"], "'w' is untrained, but has changed"), (["x"], "'x': not trainable"), ("w", "a list")],
)
def test_an_untrained_tensor_must_exist_and_be_unchanged(federate, untrained, why):
    round = federate().invite()
    with pytest.raises(InvalidUpdate, match=why):
        round.submit({"w": np.ones(3)}, variate={"w": np.ones(3)}, untrained=untrained)


def test_a_place_past_the_trainable_tensors_is_refused(federate, monkeypatch):
    encode = Update.encode

    def with_a_second_place(*args):
        header, arrays = encode(*args)
        header.untrained.append(1)
        return header, arrays

    monkeypatch.setattr(Update, "encode", with_a_second_place)
    with pytest.raises(InvalidUpdate, match="untrained holds 1, but 1 tensors"):
        returning(1)(federate().invite())


def test_a_site_that_stops_training_a_tensor_no_longer_pulls_on_it(federate):
    sites = federate(filled(0))
    pulls = {name: descending(lambda w, m=m: w - m, steps=5) for name, m in MEANS.items()}
    sites.run_round(pulls)
    for _ in range(70):
        sites.run_round(pulls | {"c": lambda r: r.submit(r.weights, lr_sum=0)})
    np.testing.assert_allclose(sites.job.weights()["w"], 35, atol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "form"),
    [
        ("scaffold", {"lr_sum": 0}),
        ("scaffold", {"variate": {}, "untrained": ["w"]}),
        ("fedavg", {}),
    ],
)
def test_a_round_without_steps_shows_in_the_status_and_the_history(federate, algorithm, form):
    sites = federate(algorithm=algorithm)
    summary = sites.run_round({"a": lambda r: r.submit(r.weights, **form), "b": returning(1)})
    assert {n: p.reason for n, p in summary.participants.items()} == {
        "a": "it took no step",
        "b": "",
    }
    assert sites.job.status().detail.endswith("; 'a' took no step in the last round")
    sites.run_round({"a": returning(2)})
    assert "no step" not in sites.job.status().detail


@pytest.mark.parametrize("form", [{"variate": {"w": np.ones(3)}}, {"lr_sum": 0.5}])
def test_a_site_with_compressed_downloads_still_knows_its_variate(federate, form):
    sites = federate(MODEL, download_compression="int8")
    for _ in range(2):
        usual = sites.run_round({"a": giving("variate", 5.0), "b": giving("variate", 1.0)})
    sites.run_round({"a": lambda r: submit_anyway(r, r.weights, untrained=["v", "large"], **form)})
    after = sites.run_round({"a": giving("variate", 5.0)})
    assert after.participants["a"].bytes_down <= usual.participants["a"].bytes_down < 1e6
