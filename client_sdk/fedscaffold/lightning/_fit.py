"""One `Trainer.fit` spans the job, and the rounds end and begin between its batches."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer

from fedscaffold._contract.records import Evaluation
from fedscaffold._site.client import Client, parts_of
from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold.lightning._progress import FitProgress, class_names
from fedscaffold.lightning._validation import Validation, size_of
from fedscaffold.torch._block.optimizers import parameters_of
from fedscaffold.torch._block.training import BlockOptions
from fedscaffold.torch._processes import Processes
from fedscaffold.torch._shared_rounds import checked_client
from fedscaffold.torch._trainers.rounds import STOPS_EARLY, TrainerRounds, numbers_in, replaced
from fedscaffold.torch._trainers.schedule import Schedule
from fedscaffold.torch._trainers.user_state import UserState

_SWAPS_WEIGHTS = "would put its own weights in place of the job's; create the job with averaging="
_TRIAL_RUNS = "would submit its trial steps; run it with a Tuner before the job"
_REFUSED_CALLBACKS = {
    "EarlyStopping": STOPS_EARLY,
    "Timer": f"(from max_time) {STOPS_EARLY}",
    "StochasticWeightAveraging": _SWAPS_WEIGHTS,
    "WeightAveraging": _SWAPS_WEIGHTS,
    "ModelPruning": "would change the tensors that the sites share; prune the job's last model",
    "BatchSizeFinder": _TRIAL_RUNS,
    "LearningRateFinder": _TRIAL_RUNS,
}


def fit(
    client: Client | None,
    trainer: Trainer,
    module: LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    datamodule: Any = None,
    proximal: float = 0.0,
    state_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Runs every round in place of `trainer.fit`, and leaves the job's last model in `module`.

    The trainer's `max_epochs` or `max_steps` is one round's work.

    Args:
        client: With several processes, only that of rank 0 is used, and the others may give None.
        proximal: FedProx's μ, as for `fedscaffold.torch.train`.
        state_dir: Keeps the local tensors and the optimizers' and callbacks' state across restarts.
    """
    _check_strategy(trainer)
    options = BlockOptions(proximal=proximal, state_dir=state_dir)
    progress, validation = FitProgress(trainer), Validation()
    with progress.installed(), ExitStack() as stack:
        callback = _FitCallback(client, options, progress, validation, stack)
        stack.enter_context(_with_callbacks(trainer, callback, validation))
        trainer.fit(module, train_dataloaders, val_dataloaders, datamodule)
        callback.finish()


class _FitCallback(Callback):  # type: ignore[misc]
    """The callback that ends and begins the rounds.

    A callback's hooks come before the module's, the schedulers' and the validation. A round must
    end after those, so this wraps the ends of Lightning's loops.
    """

    _trainer: Any
    _processes: Processes
    _rounds: TrainerRounds
    _schedule: Schedule
    _user: UserState

    def __init__(
        self,
        client: Client | None,
        options: BlockOptions,
        progress: FitProgress,
        validation: Validation,
        stack: ExitStack,
    ) -> None:
        self._client, self._options = client, options
        self._progress, self._validation, self._stack = progress, validation, stack
        self._job_rounds: int | None = None
        self._rows_seen = 0
        self._has_started = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """The processes have met by now, and the module has not read the trainer's limits."""
        for callback in trainer.callbacks:
            for kind in _REFUSED_CALLBACKS.keys() & class_names(callback):
                if kind != "Timer" or callback.time_remaining() is not None:
                    raise InvalidRequest(f"{kind} {_REFUSED_CALLBACKS[kind]}")
        self._trainer, self._processes = trainer, Processes(trainer.world_size)
        # SpikeDetection cannot load its own state.
        others = [each for each in trainer.callbacks if "SpikeDetection" not in class_names(each)]
        others = [each for each in others if each not in (self, self._validation)]
        self._user = UserState(pl_module, [*others, pl_module], partial(_loaders_of, trainer))
        self._progress.user = self._user
        self._job_rounds = self._processes.from_first(lambda: _rounds_of_job(self._client))
        self._progress.span(self._job_rounds)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not pl_module.training:  # otherwise its parts keep the modes that the user gave them
            pl_module.train()
        self._progress.measure()
        self._progress.span(self._job_rounds)
        self._schedule = self._progress.schedule(self._job_rounds)
        clipping = _DeferredClipping()
        validate = self._validate if trainer.enable_validation else None
        options = replace(self._options, clip=clipping.release)
        self._rounds = TrainerRounds(
            self._client, pl_module, self._processes, options, self._user, validate
        )
        self._stack.callback(self._rounds.abandon)
        self._stack.enter_context(clipping.installed(trainer.precision_plugin))
        loop = trainer.fit_loop
        self._after(trainer.strategy, "on_train_start", partial(self._next_round, in_epoch=False))
        self._after(loop.epoch_loop, "on_advance_end", self._after_batch)
        self._after(loop, "on_advance_end", partial(self._end_round_if_done, in_epoch=False))
        self._has_started = True

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._rows_seen += size_of(batch)

    def finish(self) -> None:
        if not self._has_started:
            raise WrongState("the trainer found no training batch")
        self._rounds.check_no_round_is_open()
        self._rounds.load_last_model()

    def _validate(self) -> Evaluation | None:
        with self._schedule.kept():
            return self._validation.run(self._trainer, self._processes)

    def _after(self, target: Any, method: str, following: Callable[[], None]) -> None:
        original = getattr(target, method)

        def both(*args: Any) -> None:
            original(*args)
            following()

        self._stack.enter_context(replaced(target, **{method: both}))

    def _after_batch(self) -> None:
        ends_epoch = self._trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        if not self._progress.counts_epochs and not ends_epoch:
            self._end_round_if_done(in_epoch=True)

    def _end_round_if_done(self, *, in_epoch: bool) -> None:
        rounds = self._rounds
        if rounds.round is None or not self._progress.has_done(rounds.earlier_rounds + 1):
            return
        logged = numbers_in(self._trainer.callback_metrics)
        metrics = {name: v for name, v in logged.items() if name not in self._validation.names}
        counts = self._processes.meet("the end of a round", self._share_of_examples())
        rounds.submit(None if None in counts else round(sum(filter(None, counts))), metrics)
        self._next_round(in_epoch=in_epoch)

    def _share_of_examples(self) -> float | None:
        """This process's part of the site's training rows. A stream shows its own in an epoch."""
        sizes = [_rows_of(loader) for loader in self._trainer.fit_loop._combined_loader.flattened]
        if None not in sizes:
            return sum(filter(None, sizes))
        return self._rows_seen / self._progress.epochs if self._progress.counts_epochs else None

    def _next_round(self, *, in_epoch: bool) -> None:
        with _ended_by_sigterm():
            round = self._rounds.fetch()
        if round is None:
            self._trainer.should_stop = True
            return
        if round.total != self._job_rounds:
            self._reschedule(round.total)
        self._rows_seen = 0
        self._rounds.begin(self._trainer.optimizers, self._schedule)
        self._progress.move_to(self._rounds.earlier_rounds, in_epoch=in_epoch)

    def _reschedule(self, rounds: int | None) -> None:
        """The job has a new length, which `configure_optimizers` may have built on."""
        trainer, self._job_rounds = self._trainer, rounds
        self._progress.span(rounds)
        if not self._schedule.follows_rounds:
            return
        self._schedule.rewind()
        states = {p: s for optimizer in trainer.optimizers for p, s in optimizer.state.items()}
        trainer.strategy.setup_optimizers(trainer)
        for optimizer in trainer.optimizers:
            optimizer.state.update({p: states[p] for p in parameters_of(optimizer) if p in states})
        self._schedule = self._progress.schedule(self._job_rounds)


def _rounds_of_job(given: Client | None) -> int | None:
    client = checked_client(given)
    return parts_of(client).calls.total_rounds(client.name)


def _loaders_of(trainer: Any) -> list[Any]:
    loops = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    return [each for loop in loops for each in getattr(loop._combined_loader, "flattened", ())]


def _rows_of(loader: Any) -> float | None:
    """The rows that a loader draws from, divided among the processes that share them."""
    data, sampler = getattr(loader, "dataset", None), getattr(loader, "sampler", None)
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", sampler)
    sharers = getattr(sampler, "num_replicas", 1)
    # Under DDP, Lightning wraps a sampler of the user's.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    rows = sized_len(getattr(sampler, "indices", data))
    return None if rows is None else rows / sharers


def _check_strategy(trainer: Any) -> None:
    if "Trainer" not in class_names(trainer) or not hasattr(trainer, "fit_loop"):
        raise InvalidRequest(f"trainer must be Lightning's Trainer, not a {type(trainer).__name__}")
    strategy, names = trainer.strategy, class_names(trainer.strategy)
    if "DeepSpeedStrategy" in names or not names & {"SingleDeviceStrategy", "DDPStrategy"}:
        raise InvalidRequest(
            f"{type(strategy).__name__} shards the gradients that the correction is added to; "
            "use one device, or strategy='ddp'"
        )
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise InvalidRequest(
            "a Client cannot be copied into spawned or forked processes; use strategy='ddp'"
        )


@contextmanager
def _with_callbacks(trainer: Any, *callbacks: Callback) -> Iterator[None]:
    trainer.callbacks = [*callbacks, *trainer.callbacks]
    try:
        yield
    finally:
        trainer.callbacks = [other for other in trainer.callbacks if other not in callbacks]


@contextmanager
def _ended_by_sigterm() -> Iterator[None]:
    """Lets SIGTERM end the process. Lightning would wait for a batch, which may be hours away."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


class _DeferredClipping:
    """Defers Lightning's clipping until the correction has been added."""

    def __init__(self) -> None:
        self._deferred: dict[int, list[Callable[[], object]]] = {}
        self._is_releasing = False

    def installed(self, precision_plugin: Any) -> AbstractContextManager[None]:
        """Replaces the plugin's clipping methods, for automatic and for manual optimization."""
        automatic, manual = precision_plugin._clip_gradients, precision_plugin.clip_gradients

        def defer_automatic(module: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if module.automatic_optimization:
                self._defer(optimizer, partial(automatic, module, optimizer, *args, **kwargs))

        def defer_manual(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self._defer(optimizer, partial(manual, optimizer, *args, **kwargs))

        return replaced(
            precision_plugin, _clip_gradients=defer_automatic, clip_gradients=defer_manual
        )

    def release(self, optimizer: torch.optim.Optimizer) -> None:
        for clip in self._deferred.pop(id(optimizer), ()):
            with replaced(self, _is_releasing=True):
                clip()

    def _defer(self, optimizer: Any, clip: Callable[[], object]) -> None:
        if self._is_releasing:
            clip()
        else:
            unwrapped = getattr(optimizer, "optimizer", optimizer)
            self._deferred.setdefault(id(unwrapped), []).append(clip)
