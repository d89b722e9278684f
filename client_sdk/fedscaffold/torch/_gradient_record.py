"""Gathers what the service needs for the site's new variate, in the cheapest form that is right.

The variate is the mean of the raw gradients, weighted by learning rate. Plain SGD's weights already
hold that sum, x − y = Σ lr · (gradient + correction), so its learning rates are enough.
"""

from collections.abc import Mapping
from typing import Any

import torch

from fedscaffold._manifest import Tensors
from fedscaffold.torch._arrays import to_array, to_tensor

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


class GradientRecord:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Mapping[str, torch.Tensor],
        start: Tensors,
        correction: Mapping[str, torch.Tensor],
        *,
        clipped: bool,
    ) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._start = start
        self._correction = correction
        self._may_be_plain = (
            type(optimizer) is torch.optim.SGD
            and not clipped
            and all(p.dtype in (torch.float32, torch.float64) for p in parameters.values())
        )
        self._lr_sums = dict.fromkeys(parameters, 0.0)
        self._steps = 0
        self._sums: dict[str, torch.Tensor] | None = None

    def begin_step(self) -> None:
        groups = self._optimizer.param_groups
        if self._sums is None and not (
            self._may_be_plain and not any(group["momentum"] for group in groups)
        ):
            self._sums = {name: self._sum_so_far(name) for name in self._parameters}
        if self._sums is not None:
            self._steps += 1

    def add(self, names: list[str], gradients: list[torch.Tensor], group: dict[str, Any]) -> None:
        """Takes one group's gradients, before they are corrected."""
        lr = 1.0 if group.get("lr") is None else float(group["lr"])
        if self._sums is not None:
            unmoved = [name for name in names if not self._lr_sums[name]]
            if lr and unmoved and self._steps > 1:
                torch._foreach_zero_([self._sums[name] for name in unmoved])
            # Until a tensor has moved, its steps count equally: it may never have another mean.
            if weight := lr or float(len(unmoved) == len(names)):
                sums = [self._sums[name] for name in names]
                sign = -1 if group.get("maximize") else 1
                torch._foreach_add_(sums, gradients, alpha=sign * weight)
                if decay := self._coupled_decay(group):
                    weights = [self._parameters[name] for name in names]
                    torch._foreach_add_(sums, weights, alpha=weight * decay)
        for name in names:
            self._lr_sums[name] += lr

    def form(self) -> tuple[dict[str, float], None] | tuple[None, Tensors]:
        """`lr_sum` or `variate`, as `Round.submit` takes them. It uses the record up."""
        if self._sums is None or not any(self._lr_sums.values()):
            return self._lr_sums, None
        return None, {
            name: to_array(total.div_(self._lr_sums[name] or self._steps))
            for name, total in self._sums.items()
        }

    def _sum_so_far(self, name: str) -> torch.Tensor:
        """Not zero when a schedule turns momentum on in mid-round."""
        correction = self._correction[name]
        if not (lr_sum := self._lr_sums[name]):
            return torch.zeros_like(correction)
        total = to_tensor(self._start[name]).to(correction.device) - self._parameters[name]
        return total.sub_(correction, alpha=lr_sum)

    def _coupled_decay(self, group: dict[str, Any]) -> float:
        optimizer = self._optimizer
        if isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay"):
            return 0.0
        return float(group.get("weight_decay", 0)) if isinstance(optimizer, _COUPLED) else 0.0
