"""Gathers what the service needs for the site's new variate, in the cheapest form that is right.

The variate is the mean of the raw gradients, weighted by learning rate. Plain SGD's weights already
hold that sum, x − y = Σ lr · (gradient + correction), so its learning rates are enough to
upload, unless the loop has also changed the weights itself.
"""

from collections.abc import Mapping
from typing import Any

import torch

from fedscaffold._contract.manifest import Tensors
from fedscaffold.torch._arrays import to_array, to_tensor

_PIECE = 1 << 16  # elements that a check takes at once, so that it needs no further copy

# Their weight decay is a term of the gradient, unless a group sets decoupled_weight_decay.
_COUPLED = tuple(
    getattr(torch.optim, name)
    for name in (
        "ASGD",
        "Adadelta",
        "Adagrad",
        "Adam",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "SGD",
    )
)


class ParameterTensors:
    """Tensors that each go with a parameter, and follow it when the loop moves the model."""

    def __init__(
        self, parameters: Mapping[str, torch.Tensor], tensors: dict[str, torch.Tensor]
    ) -> None:
        self._parameters = parameters
        self._tensors = tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor, device = self._tensors[name], self._parameters[name].device
        if tensor.device != device:
            tensor = self._tensors[name] = tensor.to(device)
        return tensor


class GradientRecord:
    """The sums of one block's raw gradients, for the tensors that have a `correction`.

    `altered` says that the steps follow something other than gradient + correction.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        start: Tensors,
        correction: dict[str, torch.Tensor],
        *,
        altered: bool,
    ) -> None:
        self._parameters = parameters
        self._start = start
        self._is_plain = not altered and all(
            parameters[name].dtype in (torch.float32, torch.float64) for name in correction
        )
        self._lr_sums = dict.fromkeys(correction, 0.0)
        self._steps = dict.fromkeys(correction, 0)
        self._correction = ParameterTensors(parameters, correction)
        self._sums = ParameterTensors(
            parameters, {n: torch.zeros_like(c) for n, c in correction.items()}
        )

    def correct(
        self,
        optimizer: torch.optim.Optimizer,
        group: dict[str, Any],
        gradients: Mapping[str, torch.Tensor],
    ) -> None:
        """Records one group's gradients, and then adds the correction to them."""
        names = [name for name in gradients if name in self._steps]
        if not names:
            return
        self._is_plain &= type(optimizer) is torch.optim.SGD and not group["momentum"]
        lr = 1.0 if group.get("lr") is None else float(group["lr"])
        sign = -1 if group.get("maximize") else 1
        unmoved = [name for name in names if not self._lr_sums[name]]
        if lr and unmoved:
            torch._foreach_zero_([self._sums[name] for name in unmoved])
        # Until a tensor has moved, its steps count equally: it may never have another mean.
        if counted := names if lr else unmoved:
            sums, weight = [self._sums[name] for name in counted], lr or 1.0
            torch._foreach_add_(sums, [gradients[name] for name in counted], alpha=sign * weight)
            if decay := _coupled_decay(optimizer, group):
                weights = [self._parameters[name] for name in counted]
                torch._foreach_add_(sums, weights, alpha=weight * decay)
        for name in names:
            self._lr_sums[name] += lr
            self._steps[name] += 1
        corrections = [self._correction[name] for name in names]
        torch._foreach_add_([gradients[name] for name in names], corrections, alpha=sign)

    def note_altered(self) -> None:
        self._is_plain = False

    def form(self) -> dict[str, Any]:
        """The arguments of `Round.submit` that give the new variate. It uses the record up."""
        if not any(self._lr_sums.values()) or (
            self._is_plain and all(map(self._weights_match_record, self._steps))
        ):
            return {"lr_sum": self._lr_sums}
        return {
            "variate": {
                name: to_array(self._sums[name].div_(self._lr_sums[name] or steps or 1))
                for name, steps in self._steps.items()
            },
            "untrained": [name for name, steps in self._steps.items() if not steps],
        }

    def _weights_match_record(self, name: str) -> bool:
        """Whether x − y is what the steps alone would give, to their rounding."""
        lr_sum, parameter = self._lr_sums[name], self._parameters[name].detach()
        if not parameter.numel():
            return True
        tensors = to_tensor(self._start[name]), parameter, self._sums[name], self._correction[name]
        error = size = 0.0
        pieces = -(-parameter.numel() // _PIECE)
        for x, y, summed, correction in zip(
            *(tensor.view(tensor.shape or (1,)).chunk(pieces) for tensor in tensors), strict=True
        ):
            terms = x.to(y.device), -y, -summed * bool(lr_sum), -lr_sum * correction
            error = max(error, float(torch.stack(terms).sum(0).abs().max()))
            size = max(size, *(float(term.abs().max()) for term in terms))
        return error <= (self._steps[name] + 4) * torch.finfo(parameter.dtype).eps * size


def _coupled_decay(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> float:
    if isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay"):
        return 0.0
    return float(group.get("weight_decay", 0)) if isinstance(optimizer, _COUPLED) else 0.0
