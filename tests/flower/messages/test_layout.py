import numpy as np
import pytest
import torch
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays

from fedscaffold import InvalidRequest
from tests.flower.in_process import fit_result, numbers, packed


def ones(*shapes):
    return ndarrays_to_parameters([np.ones(shape) for shape in shapes])


def state_of(model):
    return ndarrays_to_parameters([tensor.numpy() for tensor in model.state_dict().values()])


def test_a_model_gives_names_kinds_and_zero_variates(scaffold):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    model[0].bias.requires_grad_(False)
    strategy = scaffold(initial_parameters=state_of(model), model=model)
    assert list(strategy.job.weights()) == list(model.state_dict())
    assert list(strategy.job.variates()) == ["0.weight", "1.weight", "1.bias"]
    assert [(c.shape, c.dtype, c.any()) for c in strategy.server_control_variates] == [
        ((3, 2), np.float32, False),
        ((3,), np.float32, False),
        ((3,), np.float32, False),
    ]


def test_given_variates_take_precedence_over_the_model(scaffold):
    model = torch.nn.Linear(1, 3)
    variates = ndarrays_to_parameters([np.full((3, 1), 2.0), np.full(3, 5.0)])
    strategy = scaffold(
        initial_parameters=state_of(model), model=model, initial_control_variates=variates
    )
    assert numbers(strategy.server_control_variates) == [2, 5]


def test_a_tied_weight_has_two_places_in_the_list_and_one_variate(scaffold):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    strategy = scaffold(initial_parameters=state_of(model), model=model)
    y, change = np.full((2, 2), 3, np.float32), np.full((2, 2), 5, np.float32)
    assert numbers(strategy.aggregate_fit(1, [fit_result(y, y, change)], [])[0]) == [3, 3, 5]


def test_without_a_model_variates_are_matched_by_order_and_shape(scaffold):
    weights = ndarrays_to_parameters([np.ones(4), np.ones(2), np.ones(3, int), np.ones(3)])
    strategy = scaffold(initial_parameters=weights, initial_control_variates=ones(4, 3))
    assert list(strategy.job.variates()) == ["0", "3"]


def test_an_ambiguous_match_asks_for_the_indices(scaffold):
    arguments = {"initial_parameters": ones(3, 3, 3), "initial_control_variates": ones(3, 3)}
    with pytest.raises(InvalidRequest, match=r"trainable=\["):
        scaffold(**arguments)
    assert list(scaffold(**arguments, trainable=[0, 2]).job.variates()) == ["0", "2"]


def test_the_indices_alone_give_zero_variates(scaffold):
    strategy = scaffold(initial_parameters=ones(2, 3), initial_control_variates=None, trainable=[1])
    assert [c.tolist() for c in strategy.server_control_variates] == [[0, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"initial_control_variates": None}, "pass initial_control_variates, or a model"),
        ({"initial_control_variates": ones(4)}, r"control variate 0 has shape \(4,\)"),
        ({"initial_control_variates": ones(3, 3)}, "control variate 1"),
        ({"initial_control_variates": ones(4), "trainable": [0]}, "do not have the shapes"),
        ({"trainable": [1]}, "from 0 to 0, not 1"),
        ({"trainable": [0, 0]}, "repeats an index"),
        ({"trainable": "0"}, "list of indices"),
        ({"initial_parameters": packed(np.ones(3, int)), "trainable": [0]}, "int64"),
        ({"initial_parameters": [np.ones(3)]}, "ndarrays_to_parameters"),
    ],
)
def test_variates_that_cannot_be_placed_are_refused(scaffold, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        scaffold(**arguments)


def test_the_callers_parameters_are_left_as_they_are(scaffold):
    weights = packed(6)
    strategy = scaffold(initial_parameters=weights, initial_control_variates=packed(1))
    assert len(parameters_to_ndarrays(weights)) == 1
    assert numbers(strategy.initial_parameters) == [6, 1]
