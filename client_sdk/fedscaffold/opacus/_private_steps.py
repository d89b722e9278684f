"""What a training block adds for a DPOptimizer: secret noise, the budget, and checks for leaks."""

import secrets
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from opacus.optimizers import AdaClipDPOptimizer, DPOptimizer

from fedscaffold._contract.checks import listed
from fedscaffold._contract.records import PrivacySpent
from fedscaffold.errors import InvalidRequest
from fedscaffold.opacus._batches import discard_drawn_batches, use_batch
from fedscaffold.opacus._budget import Account
from fedscaffold.opacus._clipped_sum import ClippedSum
from fedscaffold.opacus._ledger import History, step_count
from fedscaffold.torch._model.names import named_tensors


class _BudgetSpent(BaseException):
    """The end of the user's loop. It is no Exception, which a loop might catch and skip."""


class PrivateSteps:
    """The private steps of one block, each checked and paid for before it is taken."""

    def __init__(self, optimizer: Any, model: torch.nn.Module, account: Account | None) -> None:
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
        if account is not None and any(p.dtype.itemsize < 4 for p in optimizer.params):
            raise InvalidRequest(
                "a Budget needs parameters of 32 bits or more, since rounding the clipped sum to "
                "fewer lets one row move it further than the noise covers; use bfloat16 autocast"
            )
        data = None if account is None else account.engine.dataset
        self.examples = len(data) if isinstance(data, Sized) else None
        self.stopped = False
        self._device = devices.pop()
        self._optimizer = optimizer
        self._account = account
        self._sum = ClippedSum(optimizer)
        self._noised: History | None = None  # the step, as the budget's engine counted it
        self._refusal: InvalidRequest | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        optimizer = self._optimizer
        with ExitStack() as stack:
            if self._account is not None:
                stack.enter_context(self._account.spending())
            if not (optimizer.secure_mode and _is_cryptographic(optimizer.generator)):
                stack.callback(setattr, optimizer, "generator", optimizer.generator)
                optimizer.generator = secret_generator(self._device)
                if optimizer.noise_multiplier:
                    stack.enter_context(secret_global_generator())
            stack.callback(optimizer.attach_step_hook, optimizer.step_hook)
            optimizer.attach_step_hook(partial(self._after_noise, optimizer.step_hook))
            # With this, a GradScaler shows itself by setting found_inf.
            optimizer._step_supports_amp_scaling = True
            stack.callback(delattr, optimizer, "_step_supports_amp_scaling")
            stack.enter_context(self._sum.followed())
            if optimizer._is_last_step_skipped:
                self._drop_unfinished_batch()
            stack.callback(self._drop_unfinished_batch)
            with suppress(_BudgetSpent):
                yield

    def admit(self) -> None:
        """Allows or refuses a step that Opacus has noised and counted, before the weights move."""
        step, self._noised = self._noised, None
        try:
            self._check(step, *self._sum.take())
        except InvalidRequest as refusal:
            self._refusal = refusal
            raise
        if self._account is not None and (self.stopped or not self._account.spend(step or [])):
            self.stopped = True
            raise _BudgetSpent

    def release(
        self, changed_buffers: list[str], changed_outside: list[str]
    ) -> PrivacySpent | None:
        """What the update reports, if it may leave the site."""
        if self._refusal is not None:  # which a loop that skips bad batches has caught
            raise self._refusal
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
        return None if self._account is None else self._account.spent

    def _check(self, step: History | None, rows: int, bound: float) -> None:
        optimizer = self._optimizer
        if step is None:
            raise InvalidRequest(
                "this step would be without clipping or noise: step the optimizer that "
                "make_private returned, not the one that it wraps"
            )
        if vars(optimizer).pop("found_inf", None) is not None:
            del optimizer.grad_scale
            raise InvalidRequest(
                "GradScaler cannot be used with DP-SGD: Opacus would clip the scaled gradients, "
                "and a skipped step would reveal an un-noised one; use bfloat16 autocast"
            )
        if self._account is None:
            return
        if step_count(step) != 1:
            raise InvalidRequest(
                "the Budget's engine did not count this step: use the engine that made this "
                "optimizer, and do not replace its hook with attach_step_hook"
            )
        ((noise, sample_rate, _),) = step
        if not noise:  # ε is infinite, and so rests on nothing
            return
        is_adaptive = hasattr(optimizer, "_adjusted_noise_multiplier")
        if is_adaptive or isinstance(optimizer, AdaClipDPOptimizer):
            raise InvalidRequest(
                "a Budget does not cover adaptive clipping, whose bound follows each batch's exact "
                "size; use flat, per-layer or ghost clipping"
            )
        if bound > optimizer.max_grad_norm * (1 + 1e-6):
            raise InvalidRequest(
                f"rows were clipped to a norm of {bound:g}, but the noise is for "
                f"{optimizer.max_grad_norm:g}; change max_grad_norm only under flat clipping, "
                "and between logical batches"
            )
        if not use_batch(rows, sample_rate):
            raise InvalidRequest(
                "this step is not on one whole, new Poisson batch, as ε assumes: take each batch "
                "once from the loader that make_private returned with poisson_sampling=True, give "
                "the model one row for each example, and start BatchMemoryManager's loader anew "
                "in each block"
            )

    def _after_noise(self, hook: Callable[[Any], None] | None, optimizer: Any) -> None:
        count = partial(hook or (lambda _: None), optimizer)
        if self._account is None:
            count()
        self._noised = [] if self._account is None else self._account.counted_by(count)

    def _drop_unfinished_batch(self) -> None:
        """Drops clipped gradients, which would join another batch's under one dose of noise."""
        optimizer = self._optimizer
        if optimizer._step_skip_queue or optimizer._is_last_step_skipped:
            discard_drawn_batches()  # the queue says where their logical batches end
        optimizer._step_skip_queue.clear()
        optimizer._is_last_step_skipped = False
        optimizer.zero_grad(set_to_none=True)


def _is_cryptographic(generator: torch.Generator | None) -> bool:
    """Whether it is torchcsprng's, as in secure mode. Those have PyTorch's own type."""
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
    elif device.type == "cuda":
        generator.set_offset(4 * secrets.randbits(60))  # it takes multiples of 4
    return generator


@contextmanager
def secret_global_generator() -> Iterator[None]:
    """Hides a block's other draws, such as the order of batches that are only shuffled."""
    before = torch.get_rng_state()
    torch.set_rng_state(secret_generator(torch.device("cpu")).get_state())
    try:
        yield
    finally:
        torch.set_rng_state(before)
