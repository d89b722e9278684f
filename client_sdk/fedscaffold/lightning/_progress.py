"""Stretches a trainer's limits over the job, and moves its counters and batches to a round.

Lightning can resume only from a checkpoint, so this sets what loading one would.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._trainers.rounds import replaced
from fedscaffold.torch._trainers.schedule import Schedule
from fedscaffold.torch._trainers.user_state import UserState, is_users

# Of Lightning's own callbacks, those that change the training when an epoch begins.
_SHAPE_EPOCHS = {"BaseFinetuning", "GradientAccumulationScheduler", "LambdaCallback"}


def class_names(instance: object) -> set[str]:
    """The names of its classes, since `pytorch_lightning` has its own that work alike."""
    return {kind.__name__ for kind in type(instance).__mro__}


class FitProgress:
    """A trainer's limits and counters, as a job's rounds set them.

    Attributes:
        counts_epochs: Whether a round is a number of epochs, rather than of steps.
        epochs: That number.
    """

    user: UserState

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self.epochs, self._steps = max(trainer.max_epochs or 0, 0), max(trainer.max_steps, 0)
        if not self.epochs and not self._steps:
            raise InvalidRequest(
                "set the trainer's max_epochs or max_steps to the work of one round"
            )
        self.counts_epochs = not self._steps
        self._is_countable = False  # whether an epoch's steps follow from its batches
        # Each epoch's batches, steps and batches to a step. Hooks and loaders may vary them.
        self._lengths: dict[int, tuple[float, int, int]] = {}
        self._epochs_begun = self._batches_to_skip = 0
        self._replayed_epoch: int | None = None
        self._random_at_epoch: dict[str, Any] | None = None
        self._has_drawn = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Lifts the trainer's limits, and gives them back afterwards."""
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        self._call_epoch_hooks = loop.on_advance_start
        start_drawing, advance = epoch_loop.on_run_start, epoch_loop.advance
        end_epoch = loop.on_advance_end

        def begin_epoch() -> None:
            epoch, step = self._trainer.current_epoch, self._trainer.global_step
            if epoch == self._replayed_epoch:
                self._set_counters(epoch, step, in_epoch=True)
            else:
                self._begin_epoch()
            self._replayed_epoch = None

        def draw_from_the_rounds_batch(fetcher: Any) -> None:
            saved = self._random_at_epoch if self._batches_to_skip and not self._has_drawn else None
            with self.user.same_random_state() if saved else nullcontext():
                if saved:  # it gives the order of an epoch that a restart has cut
                    self.user.set_random_state(saved)
                self._random_at_epoch = self.user.random_state()
                if self._has_drawn and not self._trainer.current_epoch:
                    iter(fetcher)  # Lightning expects epoch 0 only once
                start_drawing(fetcher)
                self._has_drawn = True
                self._skip_batches()

        def measure_and_end_epoch() -> None:
            epoch = self._trainer.current_epoch
            if self._is_countable and epoch in self._lengths:
                steps = self._trainer.global_step - sum(self._lengths[e][1] for e in range(epoch))
                batches = epoch_loop.batch_progress.current.ready
                self._lengths[epoch] = batches, steps, self._lengths[epoch][2]
            end_epoch()

        self._set_counters(0, 0)
        with (
            # Lightning would resume by itself after an exception, in the middle of a lost round.
            replaced(self._trainer._checkpoint_connector, _select_ckpt_path=lambda *_, **__: None),
            replaced(loop, max_epochs=-1, min_epochs=0),
            replaced(loop, on_advance_start=begin_epoch, on_advance_end=measure_and_end_epoch),
            replaced(epoch_loop, max_steps=-1, min_steps=None),
            replaced(epoch_loop, on_run_start=draw_from_the_rounds_batch),
            # A round that the site sits out may reload the data in the middle of an epoch.
            replaced(epoch_loop, advance=lambda _: advance(loop._data_fetcher)),
        ):
            yield

    def span(self, rounds: int | None) -> None:
        """Sets the limits to the job's length, which schedulers and modules read from them."""
        rounds = 1 if rounds == 0 else rounds  # which only evaluates
        self._loop.max_epochs = self.epochs * (rounds or 0) or -1
        self._loop.epoch_loop.max_steps = self._steps * (rounds or 0) or -1

    def measure(self) -> None:
        """Works out a round's length, once the data is set up. Of two limits, the first counts."""
        trainer = self._trainer
        batches = trainer.num_training_batches
        self._is_countable = trainer.lightning_module.automatic_optimization and self._is_sized
        if self.epochs and self._steps:
            per_epoch = batches * len(trainer.optimizers)
            if self._is_countable:
                per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
            self.counts_epochs = self.epochs * per_epoch <= self._steps
            self.epochs, self._steps = (self.epochs, 0) if self.counts_epochs else (0, self._steps)

    def has_done(self, rounds: int) -> bool:
        trainer = self._trainer
        is_cut = trainer.should_stop and not self._loop.epoch_loop._num_ready_batches_reached()
        if self.counts_epochs and is_cut:  # Lightning counts such an epoch too
            return False
        return self._is_after(rounds, trainer.current_epoch, trainer.global_step)

    def move_to(self, rounds: int, *, in_epoch: bool) -> None:
        """Sets the counters and the next batch. The earlier rounds have run or been replayed."""
        trainer = self._trainer
        now = trainer.current_epoch, trainer.global_step
        if now[0] == rounds * self.epochs if self.counts_epochs else now[1] == rounds * self._steps:
            return
        epoch, steps_into_it, step = self._place_after(rounds)
        self._set_counters(epoch, step, in_epoch=in_epoch)
        if not self._is_countable:
            return
        self._batches_to_skip = steps_into_it and steps_into_it * self._lengths[epoch][2]
        if in_epoch:
            batches = self._loop.epoch_loop.batch_progress
            if epoch == now[0] and step > now[1] and self._replayed_epoch is None:
                self._batches_to_skip -= batches.current.ready
            else:
                if epoch != self._replayed_epoch:
                    self._set_counters(epoch, step)
                    self._begin_epoch()
                iter(self._loop._data_fetcher)
                batches.reset_on_run()
            self._replayed_epoch = None
            self._skip_batches()

    def schedule(self, job_rounds: int | None) -> Schedule:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return Schedule(self._trainer.optimizers, schedulers, self, job_rounds)

    @property
    def follows_counts(self) -> bool:
        unit = "epoch" if self.counts_epochs else "step"
        return self._trainer.lightning_module.automatic_optimization and all(
            not config.reduce_on_plateau
            and (self._is_sized or (config.interval, config.frequency) == (unit, 1))
            for config in self._trainer.lr_scheduler_configs
        )

    def replay(self, earlier_rounds: int) -> None:
        epoch, done, step = self._place_after(earlier_rounds)
        if not self._is_countable:
            for each in range(epoch, epoch + self.epochs if self.counts_epochs else 0):
                self._replay_start_of(each, step)
            for _ in range(self.epochs if self.counts_epochs else self._steps):
                self._step_schedulers("epoch" if self.counts_epochs else "step", 1)
            return
        while not self._is_after(earlier_rounds + 1, epoch, step):
            self._replay_start_of(epoch, step)
            batches, steps, accumulated = self._lengths[epoch]
            if steps:
                done, step = done + 1, step + 1
                self._step_schedulers("step", int(min(done * accumulated, batches)))
            if done >= steps:
                epoch, done = epoch + 1, 0
                self._step_schedulers("epoch", epoch)

    def state_dict(self) -> dict[str, Any]:
        trainer, epoch_loop = self._trainer, self._loop.epoch_loop
        is_in_epoch = self._is_sized and not epoch_loop._num_ready_batches_reached()
        return {
            "lengths": self._lengths,
            "counters": (trainer.current_epoch, trainer.global_step),
            "batches": epoch_loop.batch_progress.current.ready if is_in_epoch else 0,
            "random": self._random_at_epoch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._has_drawn:
            return
        self._lengths, self._random_at_epoch = state["lengths"], state["random"]
        if self._is_countable:
            return
        epoch, step = state["counters"]
        if not self.counts_epochs:
            self._batches_to_skip = state["batches"]
            for earlier in range(epoch + bool(self._batches_to_skip)):
                self._replay_start_of(earlier, step)
        self._set_counters(0 if self.counts_epochs else epoch, step)

    @property
    def _is_sized(self) -> bool:
        return math.isfinite(self._trainer.num_training_batches)

    def _is_after(self, rounds: int, epoch: int, step: int) -> bool:
        return epoch >= rounds * self.epochs if self.counts_epochs else step >= rounds * self._steps

    def _place_after(self, rounds: int) -> tuple[int, int, int]:
        """The epoch, the steps into it, and all steps. What cannot be counted stays as it is."""
        trainer, epoch, step = self._trainer, 0, 0
        if not self._is_countable:
            if self.counts_epochs:
                return rounds * self.epochs, 0, trainer.global_step
            return trainer.current_epoch, 0, rounds * self._steps
        while not self._is_after(rounds, epoch, step):
            steps = self._lengths[epoch][1]
            if not self.counts_epochs and step + steps > (last := rounds * self._steps):
                return epoch, last - step, last
            epoch, step = epoch + 1, step + steps
        return epoch, 0, step

    def _replay_start_of(self, epoch: int, step: int) -> None:
        """Lets hooks and loaders see the start of an epoch that the site has missed."""
        if epoch < self._epochs_begun:
            return
        trainer, saved = self._trainer, self._lengths.get(epoch)
        shaping = [c for c in trainer.callbacks if is_users(c) or _SHAPE_EPOCHS & class_names(c)]
        self._set_counters(epoch, step)
        with replaced(trainer, callbacks=shaping):
            self._begin_epoch()
        self._replayed_epoch = epoch
        if saved:
            self._lengths[epoch] = saved

    def _begin_epoch(self) -> None:
        trainer = self._trainer
        self._call_epoch_hooks()
        self._epochs_begun = max(self._epochs_begun, trainer.current_epoch + 1)
        if self._is_countable:
            batches = min(trainer.num_training_batches, len(self._loop._combined_loader))
            accumulated = trainer.accumulate_grad_batches
            length = batches, math.ceil(batches / accumulated), accumulated
            self._lengths[trainer.current_epoch] = length

    def _step_schedulers(self, interval: str, count: int) -> None:
        for config in self._trainer.lr_scheduler_configs if self.follows_counts else ():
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
            next(self._loop._data_fetcher, None)
        self._loop.epoch_loop.batch_progress.current.increment_by(count)
