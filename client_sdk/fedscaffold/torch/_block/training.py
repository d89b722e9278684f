"""The block around a site's training loop: load x, correct each step, submit y."""

import logging
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

import torch

from fedscaffold._contract.checks import finite_metrics, listed, optional_examples, positive_number
from fedscaffold._contract.records import PrivacySpent, Receipt
from fedscaffold._site.assignment import Assignment, assignment_of
from fedscaffold._site.update import Update
from fedscaffold.errors import InvalidRequest, InvalidUpdate, WrongState
from fedscaffold.torch._arrays import to_tensor
from fedscaffold.torch._block.bound_model import BoundModel
from fedscaffold.torch._block.clipping import (
    REMEDY,
    Clip,
    ClippingCalls,
    EarlyClipping,
    clip_to_norm,
)
from fedscaffold.torch._block.gradient_record import GradientRecord
from fedscaffold.torch._block.optimizers import TRAINER_CALLS, check_optimizers
from fedscaffold.torch._block.running_statistics import RunningStatistics
from fedscaffold.torch._block.step_hooks import GradientChanges, OutsideChanges, StepHooks
from fedscaffold.torch._model.site_state import SiteState, check_local_state, note_local_state
from fedscaffold.torch._processes import Processes
from fedscaffold.torch._shared_rounds import processes_of

if TYPE_CHECKING:
    from fedscaffold.opacus._budget import Account, Budget
    from fedscaffold.opacus._private_steps import PrivateSteps

_log = logging.getLogger("fedscaffold")
_hooked: WeakSet[torch.optim.Optimizer] = WeakSet()


def train(
    round: Any,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    max_grad_norm: float | None = None,
    proximal: float = 0.0,
    state_dir: str | os.PathLike[str] | None = None,
    privacy: "Budget | None" = None,
) -> "Training":
    """A `with` block that loads the round's weights, corrects each step, and submits at its end.

    An exception in the block submits nothing.

    Args:
        round: From `Client.rounds`, `fedscaffold.torch.rounds` or the Flower bridge.
        optimizer: One, or a list of those that share the model's parameters between them.
        max_grad_norm: Clips the gradients after the correction. Your own call would be refused.
        proximal: FedProx's μ. It adds μ · (y − x) to each gradient, for the round's weights x.
        state_dir: Keeps the local tensors, own statistics and optimizer's state across restarts.
        privacy: Counts the steps of an Opacus optimizer, and ends the block before one overspends.
    """
    clip = None if max_grad_norm is None else clip_to_norm(max_grad_norm)
    options = BlockOptions(clip=clip, proximal=proximal, state_dir=state_dir, privacy=privacy)
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    return Training(round, model, optimizers, options)


@dataclass(frozen=True, kw_only=True)
class BlockOptions:
    clip: Clip | None = None
    proximal: float = 0.0
    state_dir: str | os.PathLike[str] | None = None
    privacy: "Budget | None" = None

    def __post_init__(self) -> None:
        mu = self.proximal != 0 and positive_number(self.proximal, "proximal, unless it is 0,")
        object.__setattr__(self, "proximal", float(mu))


class Training:
    """One run of a training block, as `train` returns it.

    Attributes:
        receipt: The service's answer, once the block has submitted.
        budget_spent: Whether the privacy budget ended the block.
    """

    def __init__(
        self, round: Any, model: torch.nn.Module, optimizers: Sequence[Any], options: BlockOptions
    ) -> None:
        self.receipt: Receipt | None = None
        self.budget_spent = False
        self._examples: int | None = None
        self._metrics: dict[str, float] = {}
        self._changes: GradientChanges | None = None
        self._steps = 0
        self._is_open = False
        self._block: AbstractContextManager[None] | None = self._run(
            assignment_of(round), processes_of(round), model, optimizers, options
        )

    @property
    def steps(self) -> int:
        """The steps of all the optimizers, without those that GradScaler or Opacus skipped."""
        return self._steps if self._changes is None else self._changes.steps

    def report(
        self, *, examples: int | None = None, metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Adds to what the update carries.

        Args:
            examples: The size of the site's data set, which weighs its metrics. The first is also
                the site's weight, unless its `Client` gave one.
        """
        if not self._is_open:
            raise WrongState("call report inside the train block, which submits at its end")
        if examples is not None:
            self._examples = optional_examples(examples, 0, InvalidUpdate)
        if isinstance(metrics, Mapping):
            metrics = {k: v.detach() if torch.is_tensor(v) else v for k, v in metrics.items()}
        self._metrics |= finite_metrics(metrics, InvalidUpdate)

    def __enter__(self) -> Self:
        if self._block is None or self._is_open:
            raise WrongState("a train block runs once; call train again for the next round")
        try:
            self._block.__enter__()
        except BaseException:
            self._block = None
            raise
        self._is_open = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        block, self._block, self._is_open = self._block, None, False
        try:
            return None if block is None else block.__exit__(kind, error, traceback)
        finally:
            # `run` outlives the block, and must not hold its tensors through the next download.
            self._steps, self._changes = self.steps, None

    @contextmanager
    def _run(
        self,
        assignment: Assignment,
        processes: Processes,
        model: torch.nn.Module,
        given: Sequence[Any],
        options: BlockOptions,
    ) -> Iterator[None]:
        account = None
        if options.privacy is not None:
            from fedscaffold.opacus._budget import account_of

            account = account_of(options.privacy)
        assignment.begin(None if account is None else account.terms)
        # Opacus overwrites the gradients in its own step, and then steps the optimizer it wraps.
        optimizers = [getattr(optimizer, "original_optimizer", optimizer) for optimizer in given]
        bound = BoundModel(model, assignment)
        check_optimizers(optimizers, bound.trainable)
        _check_processes(bound.state.modules.values(), given, processes)
        if any(optimizer in _hooked for optimizer in optimizers):
            raise WrongState("this optimizer is in another train block already")
        private = _private_steps(given, model, account, processes)
        self._examples = None if private is None else private.examples
        state = _restored_state(assignment, processes, model, bound, optimizers, options)
        bound.load()
        statistics = RunningStatistics(bound.state)
        for optimizer in given:
            optimizer.zero_grad(set_to_none=True)  # they belong to other weights
        record = _record(assignment, bound, options)
        early_clipping = EarlyClipping(optimizers) if record and not private else None
        calls = ClippingCalls(bound.trainable[name] for name in assignment.with_variates)
        clip = options.clip and calls.allowed()(options.clip)
        changes = GradientChanges(
            bound.trainable, early_clipping, record, assignment.weights, options.proximal, clip
        )
        self._changes = changes
        admit = None if private is None else private.admit
        # A local parameter needs no correction, but it does need noise.
        outside = OutsideChanges(bound.trainable | (private.parameters if private else {}))
        all_hooks = [StepHooks(optimizer, changes, admit, outside) for optimizer in optimizers]
        with ExitStack() as stack:
            if private is not None:
                stack.enter_context(private.running())
            else:
                stack.enter_context(calls.refused())
            stack.enter_context(statistics.counting())
            for optimizer, hooks in zip(optimizers, all_hooks, strict=True):
                _hooked.add(optimizer)
                stack.callback(_hooked.discard, optimizer)
                stack.enter_context(hooks.installed())
            yield
        for hooks in all_hooks:
            hooks.check_steps_completed()
        bound.look_again()
        spent: PrivacySpent | None = None
        if private is not None:
            self.budget_spent = private.stopped
            # Leaving drops an update in the open round, so it waits for a round without one.
            if private.stopped and not changes.steps:
                _log.warning("the privacy budget is spent, so this site leaves the job")
                assignment.leave()
                return
            spent = private.release(
                [*bound.changed(bound.buffers), *bound.changed_loss_weights()], outside.names()
            )
            # A loop that counts its rows would give away the sizes of its secret batches.
            if account is not None and "metrics" not in account.terms.unprotected:
                self._examples = private.examples
        _check_unstepped(bound, changes)
        _warn_of_the_loop(outside.names() if changes.steps else [], early_clipping)
        _check_agreement(processes, bound, assignment)
        self.receipt = processes.from_first(
            lambda: assignment.submit(
                Update(
                    weights=bound.trained_weights(),
                    **({} if record is None else record.form()),
                    examples=self._examples,
                    metrics=self._metrics,
                    privacy=spent,
                )
            )
        )
        # Only now, so that a refused update cannot leave NaN for every restart to pick up.
        if state is not None:
            processes.from_first(lambda: state.save(model, bound.local, optimizers))
        if (own := assignment.statistics) is not None and changes.steps:
            names = set(bound.changed(bound.buffers))
            changed = {name: t for name, t in bound.state.tensors.items() if name in names}
            earlier = own.differing_from(assignment.weights)
            own.update(statistics.own(changed, assignment.weights, earlier))


def _restored_state(
    assignment: Assignment,
    processes: Processes,
    model: torch.nn.Module,
    bound: BoundModel,
    optimizers: Sequence[torch.optim.Optimizer],
    options: BlockOptions,
) -> SiteState | None:
    directory = options.state_dir
    state = None if directory is None else SiteState(directory, assignment.owner)
    if bound.local:
        processes.from_first(lambda: check_local_state(assignment, model, bound.local, state))
        note_local_state(assignment, model)
    if state is not None:
        state.restore(model, bound.local, optimizers, processes)
    if directory is not None and assignment.statistics is not None:
        assignment.statistics.keep_in(directory)
    return state


def _private_steps(
    given: Sequence[Any], model: torch.nn.Module, account: "Account | None", processes: Processes
) -> "PrivateSteps | None":
    if account is None and not any(hasattr(optimizer, "original_optimizer") for optimizer in given):
        return None
    if len(given) > 1 or processes.count > 1:
        raise InvalidRequest(
            "private training takes one DPOptimizer in one process, "
            "since its noise and its budget cover no other"
        )
    from fedscaffold.opacus._private_steps import PrivateSteps

    return PrivateSteps(given[0], model, account)


def _record(
    assignment: Assignment, bound: BoundModel, options: BlockOptions
) -> GradientRecord | None:
    if not assignment.corrected:
        return None
    correction = {}
    for name in assignment.with_variates:
        values, parameter = to_tensor(assignment.correction[name]), bound.trainable[name]
        if values.shape != parameter.shape:
            raise InvalidRequest(f"the correction of {listed([name])} has another shape than it")
        wide = torch.float64 if parameter.dtype == torch.float64 else torch.float32
        correction[name] = values.to(parameter.device, wide)
    altered = bool(options.proximal)
    return GradientRecord(bound.trainable, assignment.weights, correction, altered=altered)


def _check_processes(
    modules: Iterable[torch.nn.Module], given: Sequence[Any], processes: Processes
) -> None:
    parallel = torch.nn.parallel.DistributedDataParallel
    sizes = [m.process_group.size() for m in modules if isinstance(m, parallel)]
    sizes += [getattr(optimizer, "world_size", 1) for optimizer in given]  # Opacus's attribute
    if (size := max(sizes)) > processes.count:
        raise InvalidRequest(
            f"this model is trained by {size} processes, and only this one would get the round's "
            "weights and correction; in each, take the rounds from fedscaffold.torch.rounds(client)"
        )


def _check_agreement(processes: Processes, bound: BoundModel, assignment: Assignment) -> None:
    """Refuses processes whose weights differ, since only the first one's are sent."""
    if processes.count == 1:
        return
    squares = 0.0
    for name, parameter in bound.trainable.items():
        step = parameter.detach().cpu() - to_tensor(assignment.weights[name])
        squares += float(step.double().square().sum())
    first, *others = processes.meet("the end of a train block", squares)
    if math.isfinite(first) and not all(math.isclose(first, o, rel_tol=1e-3) for o in others):
        raise InvalidRequest(
            "the site's processes have trained different weights; "
            "wrap the model in DistributedDataParallel, and give each the same optimizer"
        )


def _check_unstepped(bound: BoundModel, changes: GradientChanges) -> None:
    if moved := bound.changed(name for name in bound.trainable if name not in changes.stepped):
        raise InvalidRequest(
            f"{listed(moved)} changed without a step of the optimizer that train was given, "
            f"and so without the correction; a trainer with its own needs {TRAINER_CALLS}"
        )
    if not changes.steps:
        _log.warning("the optimizer took no step in this round, so the weights go back unchanged")


def _warn_of_the_loop(changed_outside: list[str], early_clipping: EarlyClipping | None) -> None:
    at_the_with_statement = 5
    if changed_outside:
        warnings.warn(
            f"{listed(changed_outside)} also changed outside the steps of the optimizer that train "
            "was given; any training done that way lacks the correction",
            stacklevel=at_the_with_statement,
        )
    if early_clipping is not None and early_clipping.was_seen():
        warnings.warn(
            "the gradients look clipped before the correction is added, which keeps the job from "
            f"its optimum; {REMEDY}",
            stacklevel=at_the_with_statement,
        )
