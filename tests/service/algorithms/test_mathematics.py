"""The arithmetic alone, against closed forms and exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedscaffold._contract import equations
from fedscaffold_service.algorithms import mathematics as maths

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
MOST = np.finfo(np.float64).max


def test_the_correction_is_c_minus_c_i_in_their_dtype():
    c, c_i = np.float32([2**24, 3]), np.float32([1, 5])
    assert_array_equal(equations.correction(c, c_i), np.float32([2**24 - 1, -2]), strict=True)


@pytest.mark.parametrize("scale", [0, 1e-40, 1e-22, 1e-12, 1, 1e12, 1e19, 1e37])
@pytest.mark.parametrize("size", [0, 5, 256, 100_000])
def test_a_norm_of_float32_is_right_at_any_scale(scale, size):
    values = (scale * np.random.default_rng(0).normal(size=size)).astype(np.float32)
    exact = math.fsum(float(value) ** 2 for value in values)
    assert equations.squared_norm(values) == pytest.approx(exact, rel=2e-7, abs=0)


@pytest.mark.parametrize("lr_sum", [2.0**-160, 2.0**160])
def test_lr_sum_may_lie_outside_the_range_of_float32(lr_sum):
    variate, zero = np.float32([lr_sum**-0.5]), np.float32([0])
    step = np.float32([-(lr_sum**0.5)])
    assert_array_equal(equations.variate_from_step(step, lr_sum, zero, zero), variate, strict=True)
    assert_array_equal(maths.step_from_variate(variate, lr_sum, zero, zero), step)


def test_a_step_is_stored_if_recovering_it_could_overflow():
    large, one = np.array([1.6e38]), np.ones(1)
    assert not maths.step_is_recoverable(1e-40, large, large, one, np.dtype(np.float32))


@pytest.mark.parametrize("steps", [1, 12, 100])
def test_the_new_variate_is_the_mean_raw_gradient_and_gives_the_step_back(steps):
    random = np.random.default_rng(0)
    (c, c_i), gradients = random.normal(size=(2, 5)), random.normal(size=(steps, 5))
    step = -0.1 * (gradients + c - c_i).sum(axis=0)
    mean = gradients.mean(axis=0)
    for each in (step, mean, c, c_i):
        each.flags.writeable = False
    assert_allclose(equations.variate_from_step(step, 0.1 * steps, c, c_i), mean, atol=1e-13)
    assert_allclose(maths.step_from_variate(mean, 0.1 * steps, c, c_i), step, atol=1e-13)


def test_an_element_with_no_learning_rate_takes_c_as_its_variate():
    step, lr_sum, c, c_i = np.array([[-1, 0], [0.5, 0], [3, 3], [5, 5]])
    assert_array_equal(equations.variate_from_step(step, lr_sum, c, c_i), [4, 3])


@pytest.mark.parametrize(
    ("max_c_i", "max_c", "max_x", "recoverable"),
    [
        ([1, 40], [1, 40], [1, 1], True),
        ([1, 1e9], [1, 0], [1, 1], False),
        ([1, 0], [1, 1e9], [1, 1], False),
        ([0], [0], [0], False),  # the variate may have underflowed
    ],
)
def test_a_step_is_not_recovered_from_variates_that_dwarf_any_tensor(
    max_c_i, max_c, max_x, recoverable
):
    magnitudes = map(np.array, (max_c_i, max_c, max_x))
    assert maths.step_is_recoverable(1.0, *magnitudes, np.dtype("f4")) == recoverable


def test_a_sum_of_float16_terms_does_not_overflow():
    terms = [(1, np.float16([60000]))] * 300 + [(300, np.float16([60000]))]
    assert_array_equal(maths.weighted_sum(terms, 1), 600 * 60000)


def test_the_server_learning_rate_scales_the_step():
    assert_array_equal(maths.server_step(np.array([6.0]), np.array([40.0]), 0.25), 16)


@pytest.mark.parametrize(
    ("terms", "mean"),
    [
        ([(1, 2.0), (3, 6.0)], 5),
        ([(1, MOST), (1, MOST), (2, -MOST / 2)], MOST / 4),
        ([(1, MOST)] * 3, MOST),
        ([(1, 0.1)] * 3, 0.1),  # their rounded sum, over 3, is not 0.1
    ],
)
def test_a_floating_mean_neither_overflows_nor_leaves_the_range_of_its_terms(terms, mean):
    arrays = [(weight, np.array([value])) for weight, value in terms]
    assert maths.bounded_mean(arrays, sum(weight for weight, _ in terms), 1)[0] == mean
    assert equations.mean_metric(terms) == pytest.approx(mean, rel=1e-15)


def test_a_mean_of_metrics_that_are_not_finite_is_not_finite_either():
    assert equations.mean_metric([(1, 2.0), (3, np.inf)]) == np.inf
    assert np.isnan(equations.mean_metric([(1, -np.inf), (3, np.inf)]))


@pytest.mark.parametrize("weights", [(1, 1), (3, 1), (2**40 + 1, 2**40 + 1)])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_means_are_exact_with_ties_to_even(dtype, weights):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    pairs = [(0, 1), (1, 2), (most, most), (most - 1, most), (least, least + 1), (least, most)]
    exact = [round(Fraction(weights[0] * a + weights[1] * b, sum(weights))) for a, b in pairs]
    terms = zip(weights, np.array(pairs, dtype).T, strict=True)
    mean = maths.exact_mean(terms, len(pairs), dtype)
    assert_array_equal(mean, np.array(exact, dtype), strict=True)


def test_booleans_go_by_majority_and_a_tie_is_false():
    votes = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0], [0, 0, 0]], bool)
    mean = maths.exact_mean([(1, vote) for vote in votes], 3, bool)
    assert_array_equal(mean, np.array([True, False, False]), strict=True)


def test_a_norm_is_taken_in_float64():
    assert equations.squared_norm(np.float16([[300], [400]])) == 500**2


@pytest.mark.parametrize(("values", "size"), [([1, -3], 3), ([], 0), ([1, np.nan, 2], np.nan)])
def test_the_magnitude_is_the_largest_absolute_value_and_hides_no_nan(values, size):
    assert_array_equal(equations.magnitude(np.array(values)), size)


def distances_to_the_optimum(dissimilarity, *, corrected):
    """The paper's pair, x² + Gx and −Gx, whose mean is least at 0. One element for each G."""
    gradients = [lambda w: 2 * w + dissimilarity, lambda w: -dissimilarity]
    x, variates, distances = np.ones(3), np.zeros((2, 3)), []
    for _ in range(80):
        c, steps = maths.server_variate(variates.sum(axis=0), 2), []
        for gradient, c_i in zip(gradients, variates, strict=True):
            y = x.copy()
            for _ in range(10):
                y -= 0.02 * (gradient(y) + corrected * equations.correction(c, c_i))
            steps.append((1, equations.step_between(x, y)))
            c_i[:] = equations.variate_from_step(y - x, 10 * 0.02, c, c_i)
        x = maths.server_step(x, maths.weighted_sum(steps, 3) / 2, 1.0)
        distances.append(np.abs(x))
    return distances


def test_scaffolds_rate_does_not_depend_on_dissimilarity_and_fedavg_stalls():
    dissimilarity = np.array([1.0, 10.0, 100.0])
    distances = distances_to_the_optimum(dissimilarity, corrected=True)
    earlier, last = distances[-21], distances[-1]
    assert (last < 1e-6).all()
    assert_allclose(last / earlier, (last / earlier)[0], rtol=1e-3)
    shrink = (1 - 2 * 0.02) ** 10
    fixed_point = dissimilarity * (10 * 0.02 / (1 - shrink) - 1 / 2)
    stalled = distances_to_the_optimum(dissimilarity, corrected=False)[-1]
    assert_allclose(stalled, fixed_point, rtol=1e-4)
