"""Whole runs, against SCAFFOLD as the paper writes it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.federation import descending
from tests.support.waiting import eventually

STEPS, LR = 4, 0.05


def paper(x, gradients, schedule, server_lr):
    """Algorithm 1 with option II. Yields x, c and the c_i after each round."""
    c, c_i = np.zeros_like(x), {name: np.zeros_like(x) for name in gradients}
    for sampled in schedule:
        moves, changes = [], []
        for name in sampled:
            y = x.copy()
            for _ in range(STEPS):
                y -= LR * (gradients[name](y) - c_i[name] + c)
            new = c_i[name] - c + (x - y) / (STEPS * LR)
            moves.append(y - x), changes.append(new - c_i[name])
            c_i[name] = new
        x = x + server_lr * np.mean(moves, axis=0)
        c = c + len(sampled) / len(gradients) * np.mean(changes, axis=0)
        yield x, c, c_i


def quadratics(size, names="abcde"):
    random = np.random.default_rng(0)
    shapes = {name: (random.uniform(0.5, 3, size), random.normal(size=size)) for name in names}
    return {name: lambda w, a=a, b=b: a * (w - b) for name, (a, b) in shapes.items()}


def flat(tensors):
    return np.concatenate([array.ravel() for array in tensors.values()]).astype(np.float64)


def site(gradient, form, own_variate):
    def train(round):
        def shaped(values):
            ends = np.cumsum([array.size for array in round.weights.values()])
            parts = zip(round.weights.items(), np.split(values, ends[:-1]), strict=True)
            return {k: part.reshape(like.shape).astype(like.dtype) for (k, like), part in parts}

        y, seen = flat(round.weights), []
        for _ in range(STEPS):
            seen.append(gradient(y))
            y = y - LR * (seen[-1] + flat(round.correction))
        old, own_variate[:] = own_variate.copy(), np.mean(seen, axis=0)
        forms = {
            "lr_sum": STEPS * LR,
            "variate": shaped(own_variate),
            "variate_delta": shaped(own_variate - old),
        }
        return round.submit(shaped(y), **{form: forms[form]})

    return train


def check_against_the_paper(sites, forms, schedule, tolerance):
    start = flat(sites.job.weights())
    gradients = quadratics(start.size)
    trainers = {
        name: site(gradients[name], form, np.zeros(start.size))
        for name, form in zip(gradients, forms, strict=True)
    }
    sites.join(*gradients)
    for sampled, (x, c, c_i) in zip(schedule, paper(start, gradients, schedule, 0.8), strict=True):
        sites.run_round({name: trainers[name] for name in sampled})
        assert_allclose(flat(sites.job.weights()), x, atol=tolerance, rtol=0)
        assert_allclose(flat(sites.job.variates()), c, atol=10 * tolerance, rtol=0)
        for name in sampled:
            assert_allclose(flat(sites.job.variates(name)), c_i[name], atol=10 * tolerance, rtol=0)


@pytest.mark.parametrize("form", ["lr_sum", "variate", "variate_delta"])
def test_each_form_follows_the_paper(federate, form):
    random = np.random.default_rng(2)
    schedule = [random.choice(list("abcde"), n, replace=False).tolist() for n in (2, 2, 5, 5, 2, 2)]
    sites = federate({"w": np.ones(7)}, server_learning_rate=0.8)
    check_against_the_paper(sites, [form] * 5, schedule, 1e-13)


def test_mixed_forms_follow_the_paper_across_blocks_and_dtypes(federate):
    shapes = [(100,), (300, 500), (), (0,), (131072,), (3, 3), (70001,), (255,)]
    weights = {f"t{n}": np.ones(s, "f8" if n > 5 else "f4") for n, s in enumerate(shapes)}
    weights["t0"][:] = 0  # its steps cannot be recovered from its variates
    sites = federate(weights, server_learning_rate=0.8)
    forms = ["lr_sum", "variate", "variate_delta", "lr_sum", "lr_sum"]
    check_against_the_paper(sites, forms, ["abcde", "ac", "bde", "abcde"], 2e-6)


def test_an_automatic_job_follows_the_paper_with_the_members_that_it_sampled(federate):
    sites = federate(
        {"w": np.ones(7)},
        manual=False,
        min_clients=5,
        fraction=0.4,
        quorum=2,
        server_learning_rate=0.8,
    )
    gradients, job = quadratics(7), sites.job
    sites.join(*gradients)
    for number in range(1, 11):
        for name in eventually(lambda n=number: (s := job.status()).round == n and s.waiting_for):
            descending(gradients[name], STEPS, LR)(sites.fetch(name))
    eventually(lambda: job.status().model == 10)
    schedule = [summary.counted for summary in job.history()]
    assert {len(sampled) for sampled in schedule} == {2}
    *_, (x, _, _) = paper(np.ones(7), gradients, schedule, 0.8)
    assert_allclose(job.weights()["w"], x, atol=1e-13)
