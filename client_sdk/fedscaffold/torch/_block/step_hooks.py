"""Runs the block's changes to the gradients in each step that an optimizer really takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold.torch._block.gradient_changes import GradientChanges
from fedscaffold.torch._block.optimizers import parameters_of

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Tracing the hooks into a compiled step would recompile it for each count and learning rate.
_uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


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
        if self._admit is not None and not self._depth:
            self._admit()
        self._depth += 1
        if self._depth > 1:
            return args, kwargs
        self._outside.before_step()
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
