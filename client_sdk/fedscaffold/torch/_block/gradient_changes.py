"""What a step does to the gradients, in order: record, correct, add the proximal term, clip."""

from collections.abc import Mapping

import torch

from fedscaffold._contract.manifest import Tensors
from fedscaffold.torch._arrays import to_tensor
from fedscaffold.torch._block.clipping import Clip, EarlyClipping
from fedscaffold.torch._block.gradient_record import GradientRecord, ParameterTensors
from fedscaffold.torch._block.optimizers import parameters_of


class ProximalTerm:
    """μ · (y − x), the gradient of FedProx's penalty (Li et al., 2020, arXiv:1812.06127)."""

    def __init__(self, mu: float, parameters: Mapping[str, torch.Tensor], start: Tensors) -> None:
        self._mu = mu
        self._parameters = parameters
        self._start = ParameterTensors(
            parameters, {name: to_tensor(start[name]) for name in parameters}
        )

    def add(self, gradients: Mapping[str, torch.Tensor], sign: int) -> None:
        for name, gradient in gradients.items():
            gradient.add_(self._parameters[name] - self._start[name], alpha=sign * self._mu)


class GradientChanges:
    """The changes that one block makes to the gradients in each step.

    Attributes:
        steps: Those of all the optimizers together.
        stepped: The names of the parameters that have had one.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        early_clipping: EarlyClipping | None,
        record: GradientRecord | None,
        proximal: ProximalTerm | None,
        clip: Clip | None,
    ) -> None:
        self.steps = 0
        self.stepped: set[str] = set()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._early_clipping = early_clipping
        self._record = record
        self._proximal = proximal
        self._clip = clip

    def apply(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Returns the parameters that had no gradient, and were given one."""
        self.steps += 1
        if self._early_clipping is not None:
            self._early_clipping.sample(optimizer)
        filled = []
        for group in optimizer.param_groups:
            gradients = {}
            for parameter in group["params"]:
                name = self._names.get(id(parameter))
                if name is None or (parameter.grad is None and not parameter.requires_grad):
                    continue
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                    filled.append(parameter)
                elif parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                gradients[name] = parameter.grad
            self.stepped.update(gradients)
            if self._record is not None:
                self._record.correct(optimizer, group, gradients)
            if self._proximal is not None:
                self._proximal.add(gradients, -1 if group.get("maximize") else 1)
        if self._clip is not None:
            writes = _writes_to_gradients(optimizer)
            self._clip(optimizer)
            if self._record is not None and _writes_to_gradients(optimizer) != writes:
                self._record.note_altered()
        return filled


def _writes_to_gradients(optimizer: torch.optim.Optimizer) -> int:
    """Counts the writes, since a trainer's clipping hook runs even if it is set to do nothing."""
    return sum(p.grad._version for p in parameters_of(optimizer) if p.grad is not None)
