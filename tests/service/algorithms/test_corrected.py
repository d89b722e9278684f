"""Jobs in which only some tensors have variates."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fedscaffold.torch
from fedscaffold import Coordinator, InvalidOption
from fedscaffold_service import LocalService
from tests.support.federation import Federation
from tests.support.serving import blobs_in

SITES = {"flat": (1.0, 0.0), "steep": (4.0, 5.0)}
STEPS, LR = 10, 0.1


def site(curvature, centre, form):
    def train(round):
        weights, sums = round.weights, dict.fromkeys(round.weights, 0.0)
        for _ in range(STEPS):
            for name, w in weights.items():
                gradient = curvature * (w - centre)
                sums[name] = sums[name] + gradient
                w -= LR * (gradient + round.correction[name])
        variate = {name: total / STEPS for name, total in sums.items()}
        given = {"lr_sum": {"head": STEPS * LR}, "variate": variate}
        return round.submit(weights, **{form: given[form]})

    return train


@pytest.mark.parametrize("compression", [None, "int8"])
def test_a_corrected_tensor_reaches_the_optimum_and_the_others_fedavgs_point(federate, compression):
    model = {name: np.zeros(2) for name in ("before", "head", "after")}
    sites = federate(model, corrected=["h*"], compression=compression)
    trainers = {"flat": site(*SITES["flat"], "lr_sum"), "steep": site(*SITES["steep"], "variate")}
    for _ in range(25):
        sites.run_round(trainers)
    pulls = [1 - (1 - LR * curvature) ** STEPS for curvature, _ in SITES.values()]
    fedavg = np.average([centre for _, centre in SITES.values()], weights=pulls)
    ended = [w[0] for w in sites.job.weights().values()]
    # FedAvg's steps do not vanish, and int8 may round each by a 127th.
    rounding = 0.03 if compression else 1e-3
    assert_allclose(ended[::2], fedavg, atol=rounding)
    assert_allclose(ended[1], 4, atol=1e-3)
    assert list(sites.job.variates()) == list(sites.job.variates("flat")) == ["head"]
    zeros = sites.invite("flat").correction["before"]
    assert (zeros.tolist(), zeros.strides) == ([0, 0], (0,))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_corrected_head_moves_and_stores_about_what_fedavg_does(tmp_path, kind):
    def cost(name, **options):
        model = torch.nn.Sequential(torch.nn.Linear(500, 100), torch.nn.Linear(100, 2))
        with LocalService(tmp_path / name) as service, Coordinator(service.address) as coordinator:
            job = fedscaffold.torch.create_job(coordinator, name, model, manual=True, **options)
            sites, optimizer = Federation(service.address, job), kind(model.parameters(), lr=0.1)
            for member in "abab":
                with sites.torch_round(model, optimizer, member):
                    model(torch.ones(500)).sum().backward()
                    optimizer.step()
            sites.close()
        stored = sum(blob.stat().st_size for blob in blobs_in(tmp_path / name))
        return np.array([sites.summary.bytes_up, sites.summary.bytes_down, stored])

    ratios = cost("head", corrected=["1.*"]) / cost("fedavg", algorithm="fedavg")
    assert 1 <= ratios.min() <= ratios.max() < 1.05


def test_the_training_block_corrects_only_the_tensors_that_have_variates(federate):
    model = torch.nn.Linear(1, 1)
    sites = federate(model, corrected=["bias"]).make_correction_one()
    before = sites.job.weights()
    with sites.torch_round(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.5)):
        model(torch.ones(1)).backward()
        optimizer.step()
    moved = [(before[name] - w).item() for name, w in sites.job.weights().items()]
    assert moved == pytest.approx([0.5 * 1, 0.5 * (1 + 1)])
    assert sites.job.variates("a")["bias"] == pytest.approx(1)


def test_a_pattern_may_name_an_alias(federate):
    model = {"embed": np.zeros(2), "body": np.zeros(2)}
    job = federate(model, tied={"head": "embed"}, corrected=["head"]).job
    assert (list(job.variates()), job.status().options.corrected) == (["embed"], ("head",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corrected": ["w", "head.*"]}, "'head.\\*' matches no trainable tensor.*'w'"),
        ({"corrected": "w"}, "a list of patterns"),
        ({"corrected": []}, "use algorithm='fedavg'"),
        ({"corrected": ["w"], "algorithm": "fedavg"}, "keeps none"),
        ({"corrected": ["w" * 5000]}, "more than 4096 characters"),
    ],
)
def test_patterns_that_correct_nothing_are_refused(federate, options, message):
    with pytest.raises(InvalidOption, match=message):
        federate(**options)
