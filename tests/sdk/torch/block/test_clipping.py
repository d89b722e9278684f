import warnings

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_

from fedscaffold import InvalidRequest


def warnings_of(federate, treat, *, optimizers=1, batches=range(10), block=None, **options):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    parameters = list(model.parameters())
    given = [optim.SGD(parameters[i::optimizers], lr=0.3) for i in range(optimizers)]
    x, y = torch.randn(10, 16, 8), torch.randint(3, (10, 16))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with federate(model, **options).torch_round(model, given, **block or {}):
            for batch in batches:
                model.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                treat(parameters)
                for optimizer in given:
                    optimizer.step()
    return [warning for warning in caught if "look clipped" in str(warning.message)]


@pytest.mark.parametrize(
    "options", [{}, {"optimizers": 2}, {"block": {"max_grad_norm": 1}}, {"corrected": ["*"]}]
)
@pytest.mark.parametrize(
    "clip",
    [
        lambda ps: clip_grad_norm_(ps, 0.2),
        lambda ps: clip_grad_norm_(iter(ps), max_norm=1e9, foreach=False),
        lambda ps: clip_grad_value_(ps, 0.01),
        lambda ps: clip_grads_with_norm_(ps, 0.2, torch.tensor(1.0)),
    ],
)
def test_pytorchs_clipping_before_the_correction_is_refused_at_once(federate, clip, options):
    with pytest.raises(InvalidRequest, match="max_grad_norm="):
        warnings_of(federate, clip, batches=[0], **options)


def test_other_gradients_may_be_clipped_in_a_block_and_any_after_it(federate):
    other = nn.Parameter(torch.zeros(1))
    other.grad = torch.tensor([4.0])
    parameters = []
    warnings_of(federate, lambda ps: (parameters.extend(ps), clip_grad_value_(other, 3)))
    clip_grad_value_(parameters, 1e-4)
    assert other.grad == 3
    assert max(p.grad.abs().max() for p in parameters) == 1e-4


def clip_norm_by_hand(parameters):
    norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
    for parameter in parameters:
        parameter.grad.mul_(min(0.2 / norm, 1))


@pytest.mark.parametrize("options", [{}, {"optimizers": 2}, {"batches": [0] * 10}])
@pytest.mark.parametrize(
    "clip", [clip_norm_by_hand, lambda ps: [p.grad.clamp_(-0.01, 0.01) for p in ps]]
)
def test_clipping_by_hand_gets_a_warning_with_the_remedy(federate, clip, options):
    (warning,) = warnings_of(federate, clip, **options)
    assert "max_grad_norm=" in str(warning.message)
    assert warning.filename.endswith("federation.py")


@pytest.mark.parametrize("batches", [range(10), [0] * 10])
@pytest.mark.parametrize(
    "treat",
    [list, lambda ps: clip_grad_norm_(ps, torch.inf), lambda ps: [p.grad.div_(3) for p in ps]],
)
def test_measuring_or_scaling_the_gradients_gets_none(federate, treat, batches):
    assert warnings_of(federate, treat, batches=batches) == []


def test_fedavg_may_clip_as_it_likes(federate):
    assert warnings_of(federate, lambda ps: clip_grad_norm_(ps, 0.2), algorithm="fedavg") == []
