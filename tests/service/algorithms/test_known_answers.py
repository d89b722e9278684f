"""Small inputs with known answers, over real gRPC."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedscaffold import InvalidRequest
from tests.support.federation import descending, filled, giving, returning, submit_anyway


def x_of(federation):
    return federation.job.weights()["w"]


def c_of(federation, member=None):
    return federation.job.variates(member)["w"]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_server_learning_rate_scales_the_step(federate, dtype):
    sites = federate(filled(6, dtype), server_learning_rate=0.25)
    sites.run_round({"a": returning(46)})
    assert_array_equal(x_of(sites), filled(16, dtype)["w"], strict=True)


@pytest.mark.parametrize(("weighting", "mean"), [("uniform", 2), ("auto", 321 / 111)])
def test_example_counts_weigh_the_mean_unless_the_job_is_uniform(federate, weighting, mean):
    sites = federate(weighting=weighting)
    sites.run_round(
        {
            str(y): lambda round, y=y, n=n: round.submit(filled(y), lr_sum=1, examples=n)
            for y, n in [(1, 1), (2, 10), (3, 100)]
        }
    )
    assert_array_equal(x_of(sites), mean)


def test_members_that_sat_out_keep_their_variates_and_dilute_c(federate):
    sites = federate().join("c", "d")
    sites.run_round({"a": giving("variate_delta", 1), "b": giving("variate_delta", 3)})
    assert [c_of(sites, member)[0] for member in (None, *"abcd")] == [1, 1, 3, 0, 0]


def test_c_moves_by_those_counted_not_those_invited(federate):
    sites = federate()
    for name in "abcdefghij":
        sites.job.enroll(name)
    sites.run_round({name: giving("variate_delta", 10) for name in "abc"}, invited=list("abcde"))
    assert_array_equal(c_of(sites), 3)


def test_a_lone_members_variate_is_its_gradient_in_every_round(federate):
    sites = federate()
    for _ in range(3):
        sites.run_round({"a": descending(lambda w: 2, steps=5)})
        assert_allclose(c_of(sites), 2, rtol=1e-13)


def test_the_correction_alone_moves_a_site_without_a_gradient(federate):
    sites = federate().join("flat")
    sites.run_round({"steep": giving("variate", 2)})
    sites.run_round({"flat": descending(lambda w: 0)})
    assert_allclose(x_of(sites), -0.1, rtol=1e-13)


def test_the_first_round_is_fedavgs(federate):
    trainers = {str(k): descending(lambda w, k=k: k * (w - k), steps=4) for k in (1, 2, 3)}
    expected = np.mean([k + (0.5 - k) * (1 - 0.1 * k) ** 4 for k in (1, 2, 3)])
    for algorithm in ("scaffold", "fedavg"):
        sites = federate(filled(0.5), algorithm=algorithm)
        sites.run_round(trainers)
        assert_allclose(x_of(sites), expected, rtol=1e-13)


def test_fedavg_keeps_no_variates_and_needs_no_form(federate):
    sites = federate(algorithm="fedavg")
    summary = sites.run_round({"a": giving("variate", 5), "b": lambda r: r.submit(filled(4))})
    sites.job.open_round()
    assert_array_equal([sites.fetch("a").correction["w"], c_of(sites), c_of(sites, "a")], 0)
    assert_array_equal(x_of(sites), 2)
    assert summary.bytes_down == summary.bytes_up == 2 * 24


def test_an_eviction_and_a_join_move_c_at_once(federate):
    sites = federate()
    sites.run_round({name: giving("variate", c_i) for name, c_i in [("a", 1), ("b", 2), ("c", 6)]})
    sites.job.evict("c")
    assert_array_equal(c_of(sites), 1.5)
    sites.join("d")
    assert_array_equal(c_of(sites), 1)


def test_changes_during_a_round_wait_for_its_close(federate):
    sites = federate()
    sites.run_round({name: giving("variate", c_i) for name, c_i in [("a", 1), ("b", 2), ("c", 6)]})
    sites.job.open_round()
    submit_anyway(sites.fetch("c"), filled(1000), variate=filled(1000))
    sites.job.evict("c")
    sites.join("d", "e")
    round = sites.fetch("a")
    assert_array_equal(round.correction["w"], 3 - 1)
    round.submit(filled(-4), lr_sum=1)
    assert sites.job.close_round().participants["c"].outcome == "dropped"
    assert_array_equal(x_of(sites), -4)
    assert_array_equal(c_of(sites, "a"), 1 - 3 + 4)
    assert_array_equal(c_of(sites), (2 + 2 + 0 + 0) / 4)


@pytest.mark.parametrize("huge", [1e12, 1e30])
@pytest.mark.parametrize(("way", "c"), [("evicted", 1.5), ("replaced", 2)])
def test_a_huge_variate_leaves_no_trace(federate, huge, way, c):
    sites = federate(filled(0, np.float32))
    sites.run_round({"a": giving("variate", 1), "b": giving("variate", 2)})
    sites.run_round({"c": giving("variate", huge)})
    if way == "evicted":
        sites.job.evict("c")
    else:
        sites.run_round({"c": giving("variate", 3)})
    assert_array_equal(c_of(sites), c)


def test_a_variate_that_shrinks_by_stages_leaves_no_trace(federate):
    sites = federate()
    sites.run_round({"a": giving("variate", 0.1)})
    for exponent in range(30, -1, -3):
        sites.run_round({"b": giving("variate", 10.0**exponent)})
    assert_allclose(c_of(sites), 0.55, rtol=1e-11)


def test_weighting_by_examples_weighs_every_mean(federate):
    sites = federate(weighting="examples").join("a", "b", examples=1).join("c", examples=2)
    sites.run_round({"c": giving("variate", 8)})
    assert_array_equal(c_of(sites), 4)
    sites.run_round({"a": returning(3), "c": returning(6)})
    assert_array_equal(x_of(sites), (3 + 2 * 6) / 3)
    assert_array_equal(c_of(sites), ((0 - 4 - 3) + 0 + 2 * (8 - 4 - 6)) / 4)


def test_a_weighted_job_needs_a_weight_that_stays_put(federate):
    sites = federate(weighting="examples").join("a", examples=5)
    with pytest.raises(InvalidRequest, match="must give its number of examples"):
        sites.join("b")
    with pytest.raises(InvalidRequest, match="enrolled with 5 examples, not 6"):
        sites.join("a", examples=6)
    assert {m.name: m.examples for m in sites.job.status().members.values()} == {"a": 5}


def test_everyone_starts_at_the_initial_variates(federate):
    sites = federate(initial_variates=filled(3))
    assert_array_equal(c_of(sites), 3)
    sites.run_round({"a": giving("variate_delta", 6)})
    sites.join("b", "c")
    assert [c_of(sites, member)[0] for member in (None, "a", "b")] == [5, 9, 3]
    sites.run_round({"b": giving("variate_delta", 3)})
    assert_array_equal(c_of(sites), 6)
    for name in "abc":
        sites[name].leave()
    assert_array_equal(c_of(sites), 3)


def test_a_warm_start_sets_the_variates_and_leaves_the_model(federate):
    sites = federate({**filled(1), "count": np.array(7)}, warm_start=True)
    summary = sites.run_round({"a": returning(0), "b": returning(4)})
    assert (summary.number, sites.job.status().model) == (0, 0)
    assert (x_of(sites)[0], sites.job.weights()["count"]) == (1, 7)
    assert [c_of(sites, member)[0] for member in ("a", "b", None)] == [1, -3, -1]
    assert sites.job.open_round() == 1


def test_each_tensor_may_have_its_own_lr_sum_and_zero_gives_it_c(federate):
    names = ["fast", "empty", "slow", "still"]
    sites = federate({name: np.ones(0 if name == "empty" else 2) for name in names})
    sites.run_round({"a": giving("variate", 5), "b": giving("variate", 1)})

    def train(round):
        round.weights["fast"] -= 1
        round.weights["slow"] -= 1
        return submit_anyway(
            round, round.weights, lr_sum=dict(zip(names, [2, 9, 0.5, 0], strict=True))
        )

    sites.run_round({"a": train})
    variates, weights = sites.job.variates("a"), sites.job.weights()
    assert [variates[name][0] for name in ("fast", "slow", "still")] == [2.5, 4, 3]
    assert [weights[name][0] for name in ("fast", "slow", "still")] == [0, 0, 1]


def test_a_small_step_survives_beside_huge_variates(federate):
    sites = federate(filled(1, np.float32))
    sites.run_round({"a": giving("variate", 1e9), "b": giving("variate", -1e9)})
    sites.run_round({"a": returning(1.25)})
    assert_array_equal(x_of(sites), 1.25)


def test_a_buffer_gets_no_server_learning_rate(federate):
    sites = federate(filled(1), buffers=["w"], server_learning_rate=2)
    sites.run_round({name: lambda round: round.submit(filled(0.1)) for name in "abc"})
    assert_array_equal(x_of(sites), 0.1)
    assert sites.job.variates() == {}


def test_the_largest_buffer_values_do_not_overflow(federate):
    most = np.finfo(np.float64).max
    sites = federate(buffers=["w"])
    sites.run_round({"a": returning(most), "b": returning(most), "c": returning(-most / 2)})
    assert_allclose(x_of(sites), most / 2, rtol=1e-15)


def test_a_counter_past_float64s_precision_is_exact(federate):
    sites = federate(filled(0, np.int64))
    sites.run_round(dict.fromkeys("abc", returning(2**53 + 1)))
    assert_array_equal(x_of(sites), filled(2**53 + 1, np.int64)["w"], strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64])
def test_integer_tensors_get_their_exact_mean(federate, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    pairs = [(0, 1), (1, 2), (most, most), (most - 1, most), (least, least + 1), (least, most)]
    sites = federate({"w": np.zeros(len(pairs), dtype)})
    columns = np.array(pairs, dtype).T
    sites.run_round({str(n): lambda r, n=n: r.submit({"w": columns[n]}) for n in (0, 1)})
    expected = np.array([round(Fraction(a + b, 2)) for a, b in pairs], dtype)
    assert_array_equal(x_of(sites), expected, strict=True)


def test_booleans_go_by_majority_and_a_tie_is_false(federate):
    sites = federate({"w": np.zeros(3, bool)})
    votes = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0], [0, 0, 0]], bool)
    sites.run_round({str(n): lambda r, n=n: r.submit({"w": votes[n]}) for n in range(4)})
    assert_array_equal(x_of(sites), np.array([True, False, False]), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_come_back_as_they_went_with_float32_variates(federate, dtype):
    sites = federate(filled(1, dtype))
    sites.run_round({"a": returning(2), "b": returning(3)})
    assert (x_of(sites).dtype, x_of(sites)[0]) == (dtype, 2.5)
    assert_array_equal(c_of(sites, "b"), filled(-2, np.float32)["w"], strict=True)


def test_a_sum_past_float16s_range_does_not_overflow(federate):
    sites = federate(filled(0, np.float16))
    sites.run_round(dict.fromkeys("abc", returning(60000)))
    assert_array_equal(x_of(sites), 60000)


def test_steps_too_small_for_float16_add_up(federate):
    sites = federate(
        filled(1, np.float16), manual=False, min_clients=1, rounds=30, server_learning_rate=0.1
    )
    for round in sites["a"].rounds():
        round.submit({"w": np.nextafter(round.weights["w"], np.float16(2))}, lr_sum=1)
    assert_allclose(x_of(sites), 1 + 30 * 0.1 * 2**-10, atol=2**-11)


GRID = np.arange(24.0).reshape(4, 6)
ODD_ARRAYS = {
    "scalar": np.array(2.0),
    "empty": np.zeros((0, 3)),
    "Fortran": np.asfortranarray(GRID),
    "strided": GRID[::-2, 1::2],
    "big-endian": GRID.astype(">f4"),
    "broadcast": np.broadcast_to(GRID[0], (2, 6)),
}


@pytest.mark.parametrize("compression", [None, "int8"])
@pytest.mark.parametrize("array", ODD_ARRAYS.values(), ids=ODD_ARRAYS)
def test_an_array_counts_by_its_values_however_it_lies_in_memory(federate, array, compression):
    for initial, sent in [(array, np.zeros_like(array)), (np.zeros_like(array), array)]:
        sites = federate({"w": initial}, compression=compression)
        assert_array_equal(x_of(sites), initial)
        sites.run_round({"a": lambda r, sent=sent: r.submit({"w": sent}, variate={"w": array})})
        tolerance = 0.2 if compression else 0
        assert x_of(sites).shape == array.shape
        assert_allclose(x_of(sites), sent, atol=tolerance)
        assert_allclose(c_of(sites), array, atol=tolerance)


def test_the_result_does_not_depend_on_the_order_of_arrival(federate):
    random = np.random.default_rng(1)
    updates = {name: random.normal(size=500) * 10.0 ** random.integers(-6, 6) for name in "abcde"}
    outcomes = set()
    for order in ("abcde", "edcba", "caebd"):
        sites = federate({"w": np.ones(500)})
        for names in (order, order.replace("a", "")):
            sites.run_round(
                {n: lambda r, n=n: submit_anyway(r, {"w": updates[n]}, lr_sum=3) for n in names}
            )
        outcomes.add(x_of(sites).tobytes() + c_of(sites).tobytes())
    assert len(outcomes) == 1
