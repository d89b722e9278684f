"""Stretches a trainer's limits over the job, and moves its counters and batches to a round.

Lightning can resume only from a checkpoint, so this sets what loading one would.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch

from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._trainers.rounds import replaced
from fedscaffold.torch._trainers.schedule import Schedule


class FitProgress:
    """A trainer's limits and counters, as a job's rounds set them.

    Attributes:
        counts_epochs: Whether a round is a number of epochs, rather than of steps.
        epochs: That number.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self.epochs, self._steps = max(trainer.max_epochs or 0, 0), max(trainer.max_steps, 0)
        if not self.epochs and not self._steps:
            raise InvalidRequest(
                "set the trainer's max_epochs or max_steps to the work of one round"
            )
        self.counts_epochs = not self._steps
        self._steps_an_epoch: int | None = None
        self._batches_to_skip = 0
        self._has_drawn = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Lifts the trainer's limits, and gives them back afterwards."""
        epoch_loop = self._loop.epoch_loop
        start_epoch = epoch_loop.on_run_start

        def start_epoch_at_its_batch(fetcher: Any) -> None:
            if self._has_drawn and not self._trainer.current_epoch:
                iter(fetcher)  # Lightning expects epoch 0 only once
            start_epoch(fetcher)
            self._has_drawn = True
            self._skip_batches()

        self._set_counters(0, 0)
        with (
            replaced(self._loop, max_epochs=-1, min_epochs=0),
            replaced(
                epoch_loop, max_steps=-1, min_steps=None, on_run_start=start_epoch_at_its_batch
            ),
        ):
            yield

    def span(self, rounds: int | None) -> None:
        """Sets the limits to the job's length, which schedulers and modules read from them."""
        self._loop.max_epochs = self.epochs * (rounds or 0) or -1
        self._loop.epoch_loop.max_steps = self._steps * (rounds or 0) or -1

    def measure(self) -> None:
        """Works out a round's length, once the data is set up. Of two limits, the first counts."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization and self._is_sized:
            batches = trainer.num_training_batches
            self._steps_an_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        if self.epochs and self._steps:
            per_epoch = self._steps_an_epoch or trainer.num_training_batches
            if self._steps_an_epoch is None:
                per_epoch *= len(trainer.optimizers)
            self.counts_epochs = self.epochs * per_epoch <= self._steps
            self.epochs, self._steps = (self.epochs, 0) if self.counts_epochs else (0, self._steps)

    def has_done(self, rounds: int) -> bool:
        if self.counts_epochs:
            # Lightning counts an epoch that a stop has cut short.
            if self._trainer.should_stop and not self._loop.epoch_loop._num_ready_batches_reached():
                return False
            return bool(self._trainer.current_epoch >= rounds * self.epochs)
        return bool(self._trainer.global_step >= rounds * self._steps)

    def move_to(self, rounds: int, *, in_epoch: bool) -> None:
        """Moves the trainer to where `rounds` whole rounds would have left it."""
        trainer, per_epoch = self._trainer, self._steps_an_epoch
        if self.counts_epochs:
            if (epoch := rounds * self.epochs) != trainer.current_epoch:
                self._set_counters(epoch, epoch * per_epoch if per_epoch else trainer.global_step)
            return
        if (step := rounds * self._steps) == trainer.global_step:
            return
        if per_epoch is None:
            self._set_counters(trainer.current_epoch, step, in_epoch=in_epoch)
            return
        epoch, steps_into_it = divmod(step, per_epoch)
        self._batches_to_skip = steps_into_it * trainer.accumulate_grad_batches
        is_ahead = epoch == trainer.current_epoch and step > trainer.global_step
        self._set_counters(epoch, step, in_epoch=in_epoch)
        if in_epoch:
            batches = self._loop.epoch_loop.batch_progress
            if is_ahead:
                self._batches_to_skip -= batches.current.ready
            else:
                for loader in self._loop._combined_loader.flattened:
                    _set_sampler_epoch(loader, epoch)
                iter(self._loop._data_fetcher)
                batches.reset_on_run()
            self._skip_batches()

    def schedule(self) -> Schedule:
        trainer = self._trainer
        configs = trainer.lr_scheduler_configs
        unit = "epoch" if self.counts_epochs else "step"
        follows_counts = trainer.lightning_module.automatic_optimization and all(
            not config.reduce_on_plateau
            and (self._is_sized or (config.interval, config.frequency) == (unit, 1))
            for config in configs
        )
        schedulers = [config.scheduler for config in configs]
        return Schedule(trainer.optimizers, schedulers, self._replay if follows_counts else None)

    @property
    def _is_sized(self) -> bool:
        return math.isfinite(self._trainer.num_training_batches)

    def _replay(self, earlier_rounds: int) -> None:
        trainer, per_epoch = self._trainer, self._steps_an_epoch or 1
        steps = self.epochs * per_epoch if self.counts_epochs else self._steps
        for step in range(earlier_rounds * steps, (earlier_rounds + 1) * steps):
            epoch, steps_before = divmod(step, per_epoch)
            batches = (steps_before + 1) * trainer.accumulate_grad_batches
            self._step_schedulers("step", min(batches, trainer.num_training_batches))
            if steps_before + 1 == per_epoch:
                self._step_schedulers("epoch", epoch + 1)

    def _step_schedulers(self, interval: str, count: int) -> None:
        for config in self._trainer.lr_scheduler_configs:
            if config.interval == interval and count % config.frequency == 0:
                self._trainer.lightning_module.lr_scheduler_step(config.scheduler, None)

    def _set_counters(self, epoch: int, step: int, *, in_epoch: bool = False) -> None:
        for tracker in self._loop.epoch_progress.total, self._loop.epoch_progress.current:
            tracker.ready = tracker.started = epoch + in_epoch
            tracker.processed = tracker.completed = epoch
        loop = self._loop.epoch_loop
        loop._batches_that_stepped = step
        for steps in (
            loop.automatic_optimization.optim_progress.optimizer.step,
            loop.manual_optimization.optim_step_progress,
        ):
            steps.total.ready = steps.total.completed = step

    def _skip_batches(self) -> None:
        count, self._batches_to_skip = self._batches_to_skip, 0
        for _ in range(count):
            next(self._loop._data_fetcher)
        self._loop.epoch_loop.batch_progress.current.increment_by(count)
