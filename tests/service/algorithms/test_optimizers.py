"""The server's optimizers, against the papers' lines and against Flower's strategies."""

import math

import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAdam, FedAvgM, FedYogi
from numpy.testing import assert_allclose

from fedscaffold import InvalidOption, JobFailed, WrongState
from tests.flower.in_process import fit_result
from tests.support.federation import filled, returning, submit_anyway

STEPS = [1.0, -0.5, 0.001, 2.0, 0.25]


def moving(step):
    return lambda round: submit_anyway(
        round, {n: w + step for n, w in round.weights.items()}, lr_sum=1
    )


def models_after(sites, steps):
    for step in steps:
        sites.run_round({"a": moving(step + 1), "b": moving(step - 1)})
        yield sites.job.weights()["w"][0]


def algorithm_2(name, rate, beta1=0.9, beta2=0.99, tau=1e-3):
    x, m, v = 0.0, 0.0, tau**2
    for d in STEPS:
        m = beta1 * m + (1 - beta1) * d
        if name == "adam":
            v = beta2 * v + (1 - beta2) * d**2
        else:
            v -= math.copysign((1 - beta2) * d**2, v - d**2)
        x += rate * m / (math.sqrt(v) + tau)
        yield x


def under_flower(kind, **arguments):
    x = np.zeros(3)
    strategy = kind(initial_parameters=ndarrays_to_parameters([x]), **arguments)
    for number, step in enumerate(STEPS, 1):
        results = [fit_result(x[0] + step + spread) for spread in (1, -1)]
        (x,) = parameters_to_ndarrays(strategy.aggregate_fit(number, results, [])[0])
        yield x[0]


@pytest.mark.parametrize("algorithm", ["scaffold", "fedavg"])
@pytest.mark.parametrize("name", ["adam", "yogi"])
def test_adam_and_yogi_follow_the_paper(federate, name, algorithm):
    sites = federate(algorithm=algorithm, server_optimizer=name, server_learning_rate=0.1)
    assert_allclose([*models_after(sites, STEPS)], [*algorithm_2(name, 0.1)], rtol=1e-12)


def test_momentum_agrees_with_flowers_fedavgm(federate):
    options = {"server_learning_rate": 0.5, "server_momentum": 0.7}
    ours = [*models_after(federate(**options), STEPS)]
    assert_allclose(ours, [*under_flower(FedAvgM, **options)], rtol=1e-12)


@pytest.mark.parametrize(("name", "kind"), [("yogi", FedYogi), ("adam", FedAdam)])
def test_adam_and_yogi_agree_with_flowers_where_those_follow_the_paper(federate, name, kind):
    """Flower starts v from 0, which a tiny τ hides. Its Adam also scales η in each round."""
    sites = federate(
        server_optimizer=name, server_learning_rate=0.1, server_beta1=0.8, server_tau=1e-9
    )
    ours = np.diff([0, *models_after(sites, STEPS)])
    theirs = np.diff([0, *under_flower(kind, eta=0.1, beta_1=0.8, beta_2=0.99, tau=1e-9)])
    if name == "adam":
        exponents = np.arange(len(STEPS)) + 2
        theirs /= np.sqrt(1 - 0.99**exponents) / (1 - 0.8**exponents)
    assert_allclose(ours, theirs, rtol=1e-9)


def test_momentum_skips_buffers_a_warm_start_and_a_discarded_attempt(federate):
    sites = federate(
        filled(0) | {"mean": np.zeros(1)}, buffers=["mean"], server_momentum=0.5, warm_start=True
    )
    sites.run_round({"a": moving(100)})
    sites.run_round({"a": moving(1)})
    moving(100)(sites.invite("a"))
    sites.job.abort_round()
    sites.run_round({"a": moving(1)})
    weights = sites.job.weights()
    assert (weights["w"][0], weights["mean"][0]) == (1 + 1.5, 2)


def test_momentum_can_be_turned_on_and_off_and_then_starts_afresh(federate):
    sites, models = federate(), []
    for beta in (0, 0.5, 0.5, 0, 0.5):
        sites.job.configure(server_momentum=beta)
        models += models_after(sites, [1.0])
    assert list(np.diff([0, *models])) == [1, 1, 1.5, 1, 1]


def test_a_step_that_would_overflow_fails_the_job_and_a_lower_momentum_resumes_it(federate):
    sites = federate(filled(0, np.float16), server_momentum=0.9, manual=False, min_clients=1)
    returning(40_000)(sites.fetch("a"))
    returning(40_000)(sites.fetch("a"))
    with pytest.raises(JobFailed, match="would overflow the model in tensor 'w'; configure"):
        sites.job.wait(60)
    sites.job.configure(server_momentum=0.5, rounds=2)
    returning(40_000)(sites.fetch("a"))
    assert sites["a"].fetch_round(60) is None
    assert sites.job.weights()["w"][0] == 60_000


def test_a_second_moment_that_would_overflow_is_named(federate):
    sites = federate(filled(0, np.float32), server_optimizer="adam", server_learning_rate=0.1)
    with pytest.raises(WrongState, match="overflow the server's second moment in tensor 'w'"):
        sites.run_round({"a": returning(1e30)})
    assert (sites.job.status().state, sites.job.weights()["w"][0]) == ("failed", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"server_optimizer": "adam"}, "needs a server_learning_rate"),
        ({"server_optimizer": "yogi", "server_momentum": 0.5}, "give server_beta1"),
        ({"server_beta1": 0.5}, "server_beta1 is for server_optimizer='adam' or 'yogi'"),
        ({"server_momentum": 1}, "at least 0 and below 1"),
    ],
)
def test_options_that_would_be_ignored_or_ruinous_are_refused(federate, options, message):
    with pytest.raises(InvalidOption, match=message):
        federate(**options)


def test_adam_takes_a_rate_of_one_that_is_asked_for(federate):
    job = federate(server_optimizer="adam", server_learning_rate=1).job
    assert job.status().options.server_optimizer == "adam"
