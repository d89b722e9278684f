"""A masked job gives what one in the clear gives, with every option."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

from fedscaffold import Evaluation, InvalidUpdate, JobFailed, Moments, WrongState
from tests.support.federation import submit_anyway
from tests.support.waiting import eventually
from tests.system.masks.reference import SIZE, assert_agrees, optimum, quadratics

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "gives_variate"),
    [
        ({}, ""),
        ({"weighting": "uniform", "warm_start": True}, "b"),
        ({"fraction": 0.75, "server_momentum": 0.3, "server_learning_rate": 0.8}, "abcd"),
    ],
    ids=["plain", "warm start", "sampled"],
)
def test_each_round_follows_the_equations(masked, options, gives_variate):
    problem, sites = (
        quadratics("abcd", gives_variate=gives_variate),
        masked(None, "abcd", rounds=5, **options),
    )
    for name, site in problem.items():
        sites.join(name, examples=site.examples)
    sites.train(problem)
    assert_agrees(problem, sites.job)


def test_small_sites_stretched_steps_do_not_make_a_stable_job_diverge(masked):
    sites = masked(rounds=20)

    def run(client):
        number = "abc".index(client.name)
        rows, steps = ((1000, 31), (30, 1), (30, 1))[number]
        for round in client.rounds():
            w = round.weights["w"]
            for _ in range(steps):
                w -= 1.3 * (w - number + round.correction["w"])
            round.submit({"w": w}, lr_sum=1.3 * steps, examples=rows)

    sites.each(run, "abc")
    assert_allclose(sites.job.weights()["w"], 90 / 1060, atol=0.03)


def test_initial_variates_count_until_each_site_has_its_own(masked):
    problem, c0 = quadratics("abcd"), np.array([1.0, -2, 3])
    sites = masked(None, "abcd", rounds=4, fraction=0.75, initial_variates={"w": c0})
    for name, site in problem.items():
        sites.join(name, examples=site.examples)
    sites.train(problem)
    assert_agrees(problem, sites.job, c0)


@pytest.mark.parametrize(
    ("options", "compression"),
    [
        ({}, None),
        ({}, "int8"),
        ({"download_compression": "int8"}, None),
        (
            {
                "server_optimizer": "yogi",
                "server_learning_rate": 3,
                "server_tau": 4,
                "server_beta1": 0.2,
            },
            None,
        ),
    ],
)
def test_unequal_sites_reach_the_pooled_optimum(masked, options, compression):
    problem, sites = (
        quadratics("abc", gives_variate="b", steps=(5, 6, 7)),
        masked(rounds=70, **options),
    )
    sites.join(*problem, compression=compression).train(problem)
    assert_allclose(sites.job.weights()["w"], optimum(problem), atol=1e-9, rtol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tiny_and_huge_steps_both_arrive_whole(masked, dtype):
    sizes = {"tiny": 1e-9, "huge": 1e6, "none": 0.0, "least": float(np.finfo(dtype).tiny) ** 0.9}
    sites = masked({name: np.zeros(300, dtype) for name in sizes}, rounds=1).join(*"abc")
    random = np.random.default_rng(0)
    steps = [
        {n: (size * random.uniform(-1, 1, 300)).astype(dtype) for n, size in sizes.items()}
        for _ in "abc"
    ]
    for name, step, examples in zip("abc", steps, (1, 1000, 10**6), strict=True):
        sites.fetch(name).submit(step, lr_sum=1, examples=examples)
    sites.await_model(1)
    for name, found in sites.job.weights().items():
        mean = np.average([step[name].astype(float) for step in steps], 0, (1, 1000, 10**6))
        assert_allclose(found, mean, rtol=0, atol=4 * np.finfo(dtype).eps * sizes[name])


def test_sixteen_bit_words_halve_the_upload_and_have_no_bias(masked):
    step = np.append(np.full(40_000, 1e-5, np.float32), np.float32(1))  # a fifth of a word's unit
    sites = masked({"w": 0 * step}, rounds=1).join(*"abc", compression="bfloat16")
    for name in "abc":
        sites.fetch(name).submit({"w": step}, lr_sum=1)
    sites.await_model(1)
    assert sites.job.weights()["w"][:-1].mean() == pytest.approx(1e-5, rel=0.1)
    assert sites.job.history()[0].participants["a"].bytes_up == 2 * step.size


def test_buffers_of_every_dtype_are_averaged_and_constants_stay_exact(masked):
    start = {
        "w": np.ones((2, 0), np.float32),
        "half": np.ones((), bfloat16),
        "count": np.array([2**60 + 1, 5]),
        "flag": np.array([True, False]),
        "mask": np.float32([-3e38, 1, 1e-30]),
        "variance": np.float32([1e6, 1e-9]),
        "wide": np.array([1e9, 1.0]),
    }
    sites = masked(start, rounds=1, buffers=["mask", "variance", "wide"]).join(*"abc")
    for k, name in enumerate("abc", 1):
        changed = {
            "half": np.array(k, bfloat16),
            "count": np.array([2**60 + 1, 10 * k]),
            "flag": np.array([k == 1, k > 1]),
            "variance": np.float32([2e6 * k, 2e-9 * k]),
            "wide": np.array([k / 3, 0]),
        }
        sites.fetch(name).submit(start | changed, lr_sum=1)
    sites.await_model(1)
    found = sites.job.weights()
    assert (found["half"], *found["count"], *found["flag"]) == (2, 2**60 + 1, 20, False, True)
    assert_array_equal(found["mask"], start["mask"])
    assert_allclose(found["variance"], [4e6, 4e-9], rtol=1e-3)
    assert_allclose(found["wide"], [2 / 3, 0], rtol=1e-15)


def test_only_the_corrected_tensors_send_a_variate(masked):
    model = {"body": np.zeros(1000, np.float32), "head": np.zeros(10, np.float32)}
    sites = masked(model, rounds=2, corrected=["head"]).join(*"abc")
    for k, name in enumerate("abc", 1):
        moved = {key: value - k for key, value in model.items()}
        sites.fetch(name).submit(moved, variate={"head": k * np.arange(10)})
    correction = sites.fetch("a").correction
    assert not correction["body"].any()
    assert_allclose(correction["head"], (2 - 1) * np.arange(10), atol=1e-6)
    assert sites.job.history()[0].participants["a"].bytes_up == 4 * (1010 + 10)


def test_sums_of_any_size_add_up_and_moments_lose_no_digit(masked):
    random = np.random.default_rng(1)
    rows = {name: 1e9 + random.normal(size=(20, 2)) for name in "abc"}
    given = {"small": np.array([1e-9, 0, -3]), "large": np.array([1e200, -7e190])}
    shapes = {name: array.shape for name, array in given.items()} | Moments.shapes(2)
    sites = masked(rounds=1, sums=shapes)
    for k, name in enumerate("abc", 1):
        sums = {key: k * array for key, array in given.items()} | Moments.sums(rows[name])
        assert sites[name].submit_sums(sums, examples=20).status == "accepted"
    totals = sites["a"].totals(timeout=60)
    for name, array in given.items():
        assert_allclose(totals.sums[name], 6 * array, rtol=1e-14)
    pooled = np.concatenate(list(rows.values())) - 1e9
    assert_allclose(Moments.from_totals(totals).variance, pooled.var(0), rtol=1e-12)


def scores_of(name):
    random = np.random.default_rng(ord(name))
    labels = random.integers(2, size=200)
    return labels, 1 / (1 + np.exp(-labels - random.normal(size=200)))


@pytest.mark.parametrize("rounds", [0, 2])
def test_every_model_has_its_pooled_auc_by_the_time_that_the_job_has_finished(masked, rounds):
    problem, sites = quadratics("abc"), masked(rounds=rounds, keep_best=("pooled_auc", "max"))

    def run(client):
        for round in client.rounds(
            evaluate=lambda _: Evaluation.from_scores(*scores_of(client.name))
        ):
            problem[client.name].answer(round)

    sites.each(run, "abc")
    sites.job.wait(60)
    expected = roc_auc_score(*np.concatenate([scores_of(name) for name in "abc"], axis=1))
    aucs = [each.metrics["pooled_auc"] for each in sites.job.evaluations()]
    assert aucs == pytest.approx([expected] * (rounds + 1), abs=1e-4)
    assert sites.job.totals(rounds).sums["confusion"].sum() == 600
    assert sites.job.status().best_model == 0


def test_an_evaluation_of_two_sites_has_no_total(masked):
    problem, sites = quadratics("abc"), masked(rounds=1)

    def run(client):
        result = None if client.name == "c" else Evaluation.from_scores(*scores_of(client.name))
        for round in client.rounds(evaluate=lambda _: result):
            problem[client.name].answer(round)

    sites.each(run, "abc")
    assert "pooled_auc" not in sites.job.evaluations()[-1].metrics
    with pytest.raises(WrongState, match="cover 2 of the 3"):
        sites.job.totals(1)


def test_a_site_that_stops_training_a_tensor_stops_pulling_on_it(masked):
    problem, sites = quadratics("abcd"), masked(None, "abcd", rounds=120)

    def run(client):
        for round in client.rounds():
            if client.name == "d" and round.number > 2:
                round.submit(round.weights, lr_sum=0, examples=problem["d"].examples)
            else:
                problem[client.name].answer(round)

    sites.each(run, "abcd")
    del problem["d"]
    assert_allclose(sites.job.weights()["w"], optimum(problem), atol=1e-6, rtol=0)
    restarts = [each.variates_restarted for each in sites.job.history() if each.variates_restarted]
    assert restarts == ["member 'd' stopped training a corrected tensor"]


@pytest.mark.parametrize("how", ["untrained", "unchanged", "float32", "float64", "int64"])
def test_a_tensor_that_two_sites_train_is_never_added_up(masked, how):
    is_buffer = not how.startswith("un")
    head = np.ones(2 if how == "untrained" else 8, how if is_buffer else "float32")
    model = {"w": np.zeros(2), "head": head}
    sites = masked(model, rounds=1, max_attempts=1, buffers=["head"] * is_buffer)
    sites.join(*"abc")
    for name in "abc":
        untrained = ["head"] if name == "c" else []
        moved = {key: value + (key not in untrained) for key, value in model.items()}
        sites.fetch(name).submit(moved, lr_sum=1, untrained=untrained * (how == "untrained"))
    with pytest.raises(JobFailed, match=r"only 2 of its sites trained tensor 'head'.*make the"):
        sites.job.wait(60)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"weights": {"w": np.array([1, np.nan, 1])}}, "'w' holds NaN"),
        ({"weights": {"w": np.full(SIZE, 9.0)}}, "above max_update_norm"),
        ({"lr_sum": 1e-9}, "above max_variate_norm"),
        ({"lr_sum": 0}, "untrained, but has changed"),
        ({"lr_sum": None, "variate": {"w": np.full(SIZE, np.inf)}}, "variate of tensor 'w'"),
        ({"lr_sum": None, "variate_delta": {"w": np.ones(SIZE)}}, "give the new one with variate="),
    ],
)
def test_a_bad_update_is_refused_and_a_better_one_then_counts(masked, given, problem):
    sites = masked(rounds=1, max_update_norm=10, max_variate_norm=10).join(*"abc")
    good = {"weights": {"w": np.ones(SIZE)}, "lr_sum": 1}
    round = sites.fetch("a")
    with pytest.raises(InvalidUpdate, match=problem):
        round.submit(**good | given)
    for each in (round, sites.fetch("b"), sites.fetch("c")):
        each.submit(**good)
    sites.await_model(1)
    assert_allclose(sites.job.weights()["w"], 1)


def test_the_history_has_each_sites_norm_and_drift(masked):
    sites = masked(rounds=2).join(*"abc")
    for _ in range(2):
        for k, name in enumerate("abc", 1):
            round = sites.fetch(name)
            submit_anyway(round, {"w": round.weights["w"] + np.array([3 * k, 4 * k, 0])}, lr_sum=1)
    sites.await_model(2)
    first, second = (each.participants["a"] for each in sites.job.history())
    assert (first.update_norm, first.drift, second.drift) == (5, None, pytest.approx(5))


def test_a_manual_job_masks_when_it_is_asked_to(masked):
    problem, sites = quadratics("abc"), masked(manual=True).join(*"abc")
    sites.job.open_round()
    for name in "ab":
        problem[name].answer(sites.fetch(name))
    with pytest.raises(WrongState, match="needs 3 updates, since secure_aggregation"):
        sites.job.close_round()
    problem["c"].answer(sites.fetch("c"))
    assert sites.job.close_round().counted == ["a", "b", "c"]
    assert_agrees(problem, sites.job)


def test_a_fork_has_masks_too_and_starts_its_variates_afresh(masked):
    problem, first = quadratics("abc"), masked(rounds=1)
    first.train(problem)
    fork = masked(create=lambda _, name, **__: first.job.fork(name, 0, rounds=2))
    fork.train(problem)
    assert fork.job.status().options.secure_aggregation
    assert_agrees(problem, fork.job)


def test_forty_sites_which_mask_with_neighbours_only_add_up(masked):
    problem = quadratics([f"site-{number}" for number in range(40)])
    sites = masked(None, problem, rounds=2)
    sites.train(problem)
    eventually(lambda: sites.job.status().state == "finished")
    assert_agrees(problem, sites.job)
