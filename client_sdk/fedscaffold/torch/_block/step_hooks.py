"""Runs the block's changes to the gradients in each step that an optimizer really takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fedscaffold._contract.manifest import Tensors
from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold.torch._arrays import to_tensor
from fedscaffold.torch._block.clipping import Clip, EarlyClipping
from fedscaffold.torch._block.gradient_record import GradientRecord, ParameterTensors
from fedscaffold.torch._block.optimizers import parameters_of
from fedscaffold.torch._model.site_state import follow_model

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Tracing the hooks into a compiled step would recompile it for each count and learning rate.
_uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


class GradientChanges:
    """What each step of a block does to the gradients: record, correct, add μ · (y − x), clip.

    That term is the gradient of FedProx's penalty (Li et al., 2020, arXiv:1812.06127).

    Attributes:
        steps: Those of all the optimizers together.
        stepped: The names of the parameters that have had one.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        early_clipping: EarlyClipping | None,
        record: GradientRecord | None,
        start: Tensors,
        proximal: float,
        clip: Clip | None,
    ) -> None:
        self.steps = 0
        self.stepped: set[str] = set()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._early_clipping = early_clipping
        self._record = record
        self._parameters, self._proximal = parameters, proximal
        anchors = {name: to_tensor(start[name]) for name in parameters if proximal}
        self._start = ParameterTensors(parameters, anchors)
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
            if mu := -self._proximal if group.get("maximize") else self._proximal:
                for name, gradient in gradients.items():
                    gradient.add_(self._parameters[name] - self._start[name], alpha=mu)
        if self._clip is not None:
            writes = _writes_to_gradients(optimizer)
            self._clip(optimizer)
            if self._record is not None and _writes_to_gradients(optimizer) != writes:
                self._record.note_altered()
        return filled


def _writes_to_gradients(optimizer: torch.optim.Optimizer) -> int:
    """Counts the writes, since a trainer's clipping hook runs even if it is set to do nothing."""
    return sum(p.grad._version for p in parameters_of(optimizer) if p.grad is not None)


class OutsideChanges:
    """Notices parameters that change between steps, by autograd's version counters.

    Every write moves those, except one through `.data`.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._changed: set[str] = set()
        self.after_step()

    def before_step(self) -> None:
        self._changed.update(
            name for name, p in self._parameters.items() if p._version != self._versions[name]
        )

    def after_step(self) -> None:
        self._versions = {name: p._version for name, p in self._parameters.items()}

    def names(self) -> list[str]:
        self.before_step()
        return [name for name in self._parameters if name in self._changed]


class StepHooks:
    """The hooks before and after each step of one optimizer."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        changes: GradientChanges,
        admit: Callable[[], None] | None,
        outside: OutsideChanges,
    ) -> None:
        """`admit` runs first in each step, and raises to forbid it."""
        self._optimizer = optimizer
        self._changes = changes
        self._admit = admit
        self._outside = outside
        # A subclass that calls super().step() can fire the hooks twice, one pair inside the other.
        self._depth = 0
        self._corrected = False
        self._filled: list[torch.Tensor] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self._optimizer.register_step_pre_hook(_uncompiled(self._before)),
            self._optimizer.register_step_post_hook(_uncompiled(self._after)),
        ):
            yield

    def check_steps_completed(self) -> None:
        if self._depth:
            raise WrongState(
                "an optimizer step raised an exception that the loop caught, "
                "so the weights and the record of their gradients may disagree"
            )

    def _before(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if uses_cuda and torch.cuda.is_current_stream_capturing():
            raise InvalidRequest(
                "a CUDA graph would replay this step without the block's record of it; "
                "capture the forward and backward passes only, and step outside the graph"
            )
        if self._admit is not None and not self._depth:
            self._admit()
        self._depth += 1
        if self._depth > 1:
            return args, kwargs
        self._outside.before_step()
        follow_model(self._optimizer)
        self._corrected = False
        # A closure computes the gradients after this hook.
        if kwargs.get("closure") is not None:
            return args, kwargs | {"closure": self._correcting(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._correcting(args[1]), *args[2:]), kwargs
        self._correct()
        return args, kwargs

    def _after(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._outside.after_step()
        for parameter in self._filled:
            parameter.grad = None
        self._filled.clear()
        if not self._corrected:
            raise self._refusal("it never called its closure")

    def _correcting(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def corrected_closure() -> Any:
            if self._corrected:
                raise self._refusal("it evaluates its closure more than once in a step")
            loss = closure()
            _uncompiled(self._correct)()
            return loss

        return corrected_closure

    def _refusal(self, reason: str) -> InvalidRequest:
        return InvalidRequest(f"{type(self._optimizer).__name__} cannot run SCAFFOLD: {reason}")

    @torch.no_grad()
    def _correct(self) -> None:
        self._corrected = True
        if self._unscale():
            self._filled = self._changes.apply(self._optimizer)

    def _unscale(self) -> bool:
        """Does the unscaling that GradScaler leaves to a fused optimizer. False if it will skip."""
        found_inf = getattr(self._optimizer, "found_inf", None)
        if found_inf is not None and bool(found_inf):
            return False
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            for parameter in parameters_of(self._optimizer):
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
            self._optimizer.grad_scale = None  # type: ignore[attr-defined]
        return True
