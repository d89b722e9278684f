"""What a training block adds for a DPOptimizer: secret noise, the budget, and checks for leaks."""

import math
import secrets
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping

from fedscaffold._contract.checks import listed
from fedscaffold._contract.records import PrivacySpent
from fedscaffold.errors import InvalidRequest
from fedscaffold.opacus._budget import Budget
from fedscaffold.opacus._ledger import step_count
from fedscaffold.torch._names import named_tensors


class _BudgetSpent(BaseException):
    """Ends the user's loop. It is no Exception, so that a loop that skips bad batches ends too."""


class PrivateSteps:
    def __init__(self, optimizer: Any, model: torch.nn.Module, budget: Budget | None) -> None:
        if not isinstance(budget, Budget | None):
            raise InvalidRequest(f"privacy must be a Budget, not a {type(budget).__name__}")
        if not isinstance(optimizer, DPOptimizer):
            raise InvalidRequest(
                "private training needs the optimizer that engine.make_private returned, "
                f"not a {type(optimizer).__name__}"
            )
        noised = {id(parameter) for parameter in optimizer.params}
        self.parameters = {name: t for name, t in named_tensors(model).items() if t.requires_grad}
        if bare := [name for name, p in self.parameters.items() if id(p) not in noised]:
            raise InvalidRequest(
                f"the DPOptimizer must also hold {listed(bare)}: a local parameter that is "
                "trained without noise carries the data into every other gradient"
            )
        devices = {parameter.device for parameter in optimizer.params}
        if len(devices) != 1:
            raise InvalidRequest("private training needs its parameters on one device")
        data = None if budget is None else budget._engine.dataset
        self.examples = len(data) if isinstance(data, Sized) else None
        self.stopped = False
        self._device = devices.pop()
        self._optimizer = optimizer
        self._budget = budget
        self._counted = 0
        self._noised = False

    @contextmanager
    def running(self) -> Iterator[None]:
        optimizer = self._optimizer
        with ExitStack() as stack:
            if self._budget is not None:
                stack.enter_context(self._budget._spending())
                self._counted = step_count(self._budget._history)
            if not (optimizer.secure_mode and _is_cryptographic(optimizer.generator)):
                stack.callback(setattr, optimizer, "generator", optimizer.generator)
                optimizer.generator = secret_generator(self._device)
                if optimizer.noise_multiplier:
                    stack.enter_context(secret_sampling())
            stack.callback(optimizer.attach_step_hook, optimizer.step_hook)
            optimizer.attach_step_hook(partial(self._after_noise, optimizer.step_hook))
            # With this, a GradScaler shows itself by setting found_inf.
            optimizer._step_supports_amp_scaling = True
            stack.callback(delattr, optimizer, "_step_supports_amp_scaling")
            if isinstance(optimizer, DPOptimizerFastGradientClipping):
                stack.enter_context(refusing_unclipped(optimizer))
            stack.callback(self._drop_unfinished_batch)
            with suppress(_BudgetSpent):
                yield

    def admit(self) -> None:
        """Runs when Opacus has noised and counted a step, and the weights have not moved yet."""
        budget, noised, self._noised = self._budget, self._noised, False
        if not noised:
            raise InvalidRequest(
                "this step would be without clipping or noise: step the optimizer that "
                "make_private returned, not the one that it wraps"
            )
        if budget is not None and step_count(budget._history) != self._counted + 1:
            raise InvalidRequest(
                "the Budget's engine did not count this step: use the engine that made this "
                "optimizer, and do not replace its hook with attach_step_hook"
            )
        if vars(self._optimizer).pop("found_inf", None) is not None:
            del self._optimizer.grad_scale
            raise InvalidRequest(
                "GradScaler cannot be used with DP-SGD: Opacus would clip the scaled gradients, "
                "and a skipped step would reveal an un-noised one; use bfloat16 autocast"
            )
        if budget is not None and (self.stopped or not budget._covers_last_step()):
            budget._forget_last_step()
            self.stopped = True
            raise _BudgetSpent
        self._counted += 1

    def release(
        self, changed_buffers: list[str], changed_outside: list[str]
    ) -> PrivacySpent | None:
        """What the update reports, if it may leave the site."""
        if changed_buffers:
            raise InvalidRequest(
                f"the buffers {listed(changed_buffers)} changed without noise, so this update "
                "is not private; make them constant, or local if no gradient depends on them"
            )
        if changed_outside:
            raise InvalidRequest(
                f"{listed(changed_outside)} changed outside the DPOptimizer's steps, and so "
                "without noise; this update may not be private"
            )
        spent = None if self._budget is None else self._budget.spent
        return spent if spent is not None and math.isfinite(spent.epsilon) else None

    def _after_noise(self, hook: Callable[[Any], None] | None, optimizer: Any) -> None:
        self._noised = True
        if hook is not None:
            hook(optimizer)

    def _drop_unfinished_batch(self) -> None:
        """Clipped gradients left from it would join another batch's, under one dose of noise."""
        self._optimizer._step_skip_queue.clear()
        self._optimizer._is_last_step_skipped = False
        self._optimizer.zero_grad(set_to_none=True)


@contextmanager
def refusing_unclipped(optimizer: DPOptimizerFastGradientClipping) -> Iterator[None]:
    """Ghost clipping clips in the loss, and its optimizer would noise any gradient it is given.

    A clipped loss takes two backward passes, where any other takes one.
    """
    passes = 0
    accumulate = optimizer.accumulate

    def count_pass(_: object) -> None:
        nonlocal passes
        passes += 1

    def accumulate_if_clipped() -> None:
        nonlocal passes
        unclipped, passes = passes % 2, 0
        if unclipped:
            raise InvalidRequest(
                "this gradient is not clipped: with ghost clipping, compute the loss with "
                "the criterion that make_private returned"
            )
        accumulate()

    optimizer.accumulate = accumulate_if_clipped
    try:
        with optimizer.params[0].register_post_accumulate_grad_hook(count_pass):
            yield
    finally:
        del optimizer.accumulate


def _is_cryptographic(generator: torch.Generator | None) -> bool:
    """An engine in secure mode imports torchcsprng, whose generators have PyTorch's own type."""
    return generator is not None and "torchcsprng" in sys.modules


# The Mersenne Twister's 624 words, of 8 bytes each, in the CPU generator's saved state.
_TWISTER_WORDS = slice(24, 24 + 624 * 8)


def secret_generator(device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(secrets.randbits(64))
    if device.type == "cpu":
        # It uses only 32 bits of a seed, few enough for whoever sees an update to try them all.
        state = generator.get_state()
        words = bytearray(secrets.token_bytes(len(state[_TWISTER_WORDS])))
        state[_TWISTER_WORDS] = torch.frombuffer(words, dtype=torch.uint8)
        generator.set_state(state)
    return generator


@contextmanager
def secret_sampling() -> Iterator[None]:
    """Opacus draws its batches from the global generator, and ε assumes that no one knows them."""
    before = torch.get_rng_state()
    torch.set_rng_state(secret_generator(torch.device("cpu")).get_state())
    try:
        yield
    finally:
        torch.set_rng_state(before)
