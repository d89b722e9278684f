import numpy as np
import pytest

from fedscaffold import InvalidRequest
from fedscaffold_flower import Scaffold
from tests.flower.in_process import fit_result, numbers, packed


def read_only(*values, dtype=np.float64):
    arrays = [np.full(3, value, dtype) for value in values]
    for array in arrays:
        array.flags.writeable = False
    return arrays


def test_each_method_gives_its_formula_and_changes_nothing(scaffold):
    strategy = scaffold(
        initial_parameters=packed(6),
        initial_control_variates=packed(1),
        learning_rate=0.25,
        fraction_fit=0.5,
    )
    assert numbers(strategy.aggregate([read_only(1, 10), read_only(2, 20)])) == [1.5, 15]
    assert numbers(strategy.compute_parameter_delta(read_only(5, 1), read_only(2, 4))) == [3, -3]
    assert numbers(strategy.compute_updated_parameters(0.5, read_only(1), read_only(8))) == [5]
    assert numbers(strategy.compute_updated_weights(read_only(46))) == [16]
    assert numbers(strategy.compute_updated_control_variates(read_only(4))) == [3]
    assert numbers(strategy.server_model_weights + strategy.server_control_variates) == [6, 1]


def test_means_keep_their_dtype_and_do_not_overflow(scaffold):
    client = [np.full(2, 60000, np.float16), np.array(2**53 + 1), np.float32([0.5])]
    means = scaffold().aggregate([client] * 300)
    assert [mean.dtype for mean in means] == [np.float16, np.int64, np.float32]
    assert numbers(means) == [60000, 2**53 + 1, 0.5]


def test_the_methods_agree_with_a_real_round_on_a_buffer(scaffold):
    strategy = scaffold(initial_parameters=packed(1, 1), trainable=[0], learning_rate=2)
    predicted = strategy.compute_updated_weights(read_only(0.25, 0.1))
    strategy.aggregate_fit(1, [fit_result(0.25, 0.1, 0)], [])
    assert numbers(predicted) == numbers(strategy.server_model_weights) == [-0.5, 0.1]


@pytest.mark.parametrize(
    ("other", "message"), [([np.ones(1)], "differ in shape"), (read_only(1, 1), "differ in length")]
)
def test_lists_that_do_not_match_are_refused(scaffold, other, message):
    with pytest.raises(InvalidRequest, match=message):
        scaffold().compute_parameter_delta(read_only(1), other)


def test_overriding_the_aggregation_warns_that_it_has_no_effect():
    class Median:
        def aggregate(self, params):
            return list(np.median(params, axis=0))

    for bases, body in [((Scaffold,), {"aggregate": Median.aggregate}), ((Median, Scaffold), {})]:
        with pytest.warns(UserWarning, match="Robust.aggregate has no effect"):
            type("Robust", bases, body)
