"""One `Trainer.train()` spans the job, and a callback ends and begins the rounds inside it."""

import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from copy import copy
from functools import partial
from itertools import islice
from typing import Any

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, set_seed
from transformers.optimization import GreedyLR
from transformers.trainer_utils import has_length

from fedscaffold._contract.equations import mean_metrics
from fedscaffold._site.client import Client, parts_of
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._block.training import BlockOptions
from fedscaffold.torch._processes import Processes
from fedscaffold.torch._trainers.rounds import STOPS_EARLY, TrainerRounds, numbers_in, replaced
from fedscaffold.torch._trainers.schedule import Schedule
from fedscaffold.torch._trainers.user_state import UserState, is_users
from fedscaffold.transformers._evaluation import evaluation_of

_ENDLESS_STEPS = 10**12
_ENDLESS_SCHEDULES = ("constant", "constant_with_warmup", "inverse_sqrt")
_BY_METRIC = (torch.optim.lr_scheduler.ReduceLROnPlateau, GreedyLR)
_KEPT_STATE = (
    *("num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


def train(
    client: Client | None,
    trainer: Trainer,
    *,
    proximal: float = 0.0,
    state_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Runs every round in place of `trainer.train()`, and leaves the job's last model in it.

    The trainer's `max_steps`, or else its `num_train_epochs`, is one round's work.

    Args:
        client: Under `torchrun`, only that of rank 0 is used, and the others may give None.
        proximal: FedProx's μ, as for `fedscaffold.torch.train`.
        state_dir: Keeps the local tensors and the optimizer's and callbacks' state across restarts.
    """
    _check(trainer)
    args = trainer.args
    model: Any = trainer.model
    bound = args.max_grad_norm

    def clip(_: object) -> None:  # in the trainer's own order of summing
        torch.nn.utils.clip_grad_norm_(model.parameters(), bound)

    clipping = clip if 0 < bound < math.inf else None
    options = BlockOptions(clip=clipping, proximal=proximal, state_dir=state_dir)
    validate = None if trainer.eval_dataset is None else partial(evaluation_of, trainer)
    if (args.fp16_full_eval or args.bf16_full_eval) and not trainer.is_model_parallel:
        trainer._move_model_to_device(model, args.device)  # `train()` would, if they stayed on
    if isinstance(client, Client) and (seed := parts_of(client).calls.connection.seed) is not None:
        set_seed(args.seed ^ seed)  # the Trainer has replaced the simulator's seed with its own
    user = UserState(model, trainer.callback_handler.callbacks, list)
    rounds = TrainerRounds(client, model, Processes(args.world_size), options, user, validate)
    callback = _RoundsCallback(trainer, rounds, user)
    with ExitStack() as stack:
        stack.callback(rounds.abandon)
        # The block clips, after the correction. The other two would cast the model itself.
        stack.enter_context(
            replaced(args, max_grad_norm=0.0, fp16_full_eval=False, bf16_full_eval=False)
        )
        stack.enter_context(replaced(trainer, model_init=None))
        trainer.add_callback(callback)
        stack.callback(trainer.remove_callback, callback)
        rounds.fetch()
        while rounds.round is not None:
            callback.train(rounds.round.total)
            rounds.check_no_round_is_open()
    rounds.load_last_model()


class _RoundsCallback(TrainerCallback):
    """The callback that ends and begins the rounds."""

    def __init__(self, trainer: Trainer, rounds: TrainerRounds, user: UserState) -> None:
        self._trainer: Any = trainer
        self._rounds, self._user = rounds, user
        self._loader = trainer.get_train_dataloader()
        args = trainer.args
        self._steps_an_epoch = 0
        if has_length(self._loader):
            batches = len(self._loader)
            self._steps_an_epoch = math.ceil(batches / args.gradient_accumulation_steps)
            if not batches:
                raise InvalidRequest("the trainer's train_dataset gives no batch")
        self._steps_a_round = args.max_steps
        if args.max_steps <= 0:
            self._steps_a_round = math.ceil(args.num_train_epochs * self._steps_an_epoch)
        if self._steps_a_round <= 0:
            raise InvalidRequest("set max_steps or num_train_epochs to the work of one round")
        self._job_rounds: int | None = None
        self._schedule: Schedule | None = None
        self._scheduler: Any = None
        self._last_step = self._logged_step = 0
        self._logs: list[tuple[int, dict[str, float]]] = []
        self._is_due = self._awaits_end_of_epoch = self._is_starting = False
        self._batches: _BatchesFrom | None = None

    def train(self, job_rounds: int | None) -> None:
        """Runs until the job ends, changes its length or goes back to an earlier round."""
        trainer, self._job_rounds = self._trainer, job_rounds
        if job_rounds is None:
            _check_endless(trainer)
        _undo_preparation_for_evaluation(trainer)
        loader: Any = self._loader
        first_step, skipped = self._rounds.earlier_rounds * self._steps_a_round, 0
        if self._steps_an_epoch:
            epochs, skipped = self._place_of(first_step)
            loader = self._batches = _BatchesFrom(loader, epochs, skipped, self._user)
        call_event, self._is_starting = trainer.callback_handler.call_event, True

        # `Trainer` counts its steps and epochs from 0 in every `train()`.
        def call_in_place(event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
            if event == "on_train_begin":
                state.global_step = first_step
            if self._steps_an_epoch:
                epochs, batches = self._place_of(state.global_step)
                state.epoch = epochs + batches / len(self._loader)
            if event == "on_epoch_begin" and self._is_starting:
                self._is_starting = False
                if skipped:  # the replay has begun this epoch
                    return control
            return call_event(event, args, state, control, **kwargs)

        draw, log_evaluate_save = trainer.get_batch_samples, trainer._maybe_log_save_evaluate

        # No hook comes after these, and the round's metrics and its schedule depend on them.
        def after_step_or_epoch(*args: Any, **kwargs: Any) -> None:
            log_evaluate_save(*args, **kwargs)
            if self._is_due and not self._awaits_end_of_epoch:
                self._end_round()

        # When a stream runs dry, `Trainer` would go on asking it for all of `max_steps`.
        def next_batches(*args: Any, **kwargs: Any) -> Any:
            batches, items = draw(*args, **kwargs)
            trainer.control.should_epoch_stop |= not batches
            return batches, items

        steps = job_rounds * self._steps_a_round if job_rounds else _ENDLESS_STEPS
        with (
            replaced(trainer.args, max_steps=steps),
            replaced(trainer, get_train_dataloader=lambda: loader, get_batch_samples=next_batches),
            replaced(trainer.callback_handler, call_event=call_in_place),
            replaced(trainer, _maybe_log_save_evaluate=after_step_or_epoch),
        ):
            trainer.train()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self._last_step:
            self._is_due = control.should_log = True
            self._awaits_end_of_epoch = self._batches is not None and self._batches.is_at_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._awaits_end_of_epoch = False

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" not in (logs := kwargs["logs"]):
            return
        if steps := state.global_step - self._logged_step:
            self._logs.append((steps, numbers_in(logs)))
        self._logged_step = state.global_step

    def _end_round(self) -> None:
        self._is_due = False
        rounds, data = self._rounds, self._trainer.train_dataset
        if data is None:  # a subclass builds the loader itself
            data = getattr(self._loader, "dataset", None)
        done = rounds.earlier_rounds + 1
        rounds.submit(len(data) if has_length(data) else None, mean_metrics(self._logs))
        following = rounds.fetch()
        if following and following.total == self._job_rounds and rounds.earlier_rounds >= done:
            self._begin()
        else:
            self._trainer.control.should_training_stop = True

    def _begin(self) -> None:
        trainer = self._trainer
        optimizer = trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
            optimizer = optimizer.optimizer
        if self._schedule is None or self._scheduler is not trainer.lr_scheduler:
            self._scheduler = trainer.lr_scheduler
            self._schedule = Schedule([optimizer], [self._scheduler], self, self._job_rounds)
        self._rounds.begin([optimizer], self._schedule)
        step = self._rounds.earlier_rounds * self._steps_a_round
        trainer.state.global_step = trainer._globalstep_last_logged = self._logged_step = step
        self._last_step, self._logs = step + self._steps_a_round, []

    def _place_of(self, step: int) -> tuple[int, int]:
        """The epochs before that step, and the batches of its own epoch."""
        epochs, steps = divmod(step, self._steps_an_epoch)
        return epochs, steps * self._trainer.args.gradient_accumulation_steps

    @property
    def follows_counts(self) -> bool:
        return not isinstance(self._scheduler, _BY_METRIC)

    def replay(self, earlier_rounds: int) -> None:
        trainer, steps = self._trainer, self._steps_a_round
        handler = trainer.callback_handler
        for step in range(earlier_rounds * steps, (earlier_rounds + 1) * steps):
            if self._is_starting and self._steps_an_epoch and not step % self._steps_an_epoch:
                trainer.state.global_step = step
                users = [*filter(is_users, handler.callbacks)]
                with replaced(handler, callbacks=users), replaced(self, _is_starting=False):
                    handler.on_epoch_begin(trainer.args, trainer.state, copy(trainer.control))
            if self.follows_counts:
                self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        state = self._trainer.state
        logs = [
            {k: v for k, v in entry.items() if isinstance(v, int | float | str)}
            for entry in state.log_history
        ]
        return {name: getattr(state, name) for name in _KEPT_STATE} | {"log_history": logs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._trainer.state).update(state)


def _undo_preparation_for_evaluation(trainer: Any) -> None:
    """Resets the model, which `train()` would leave without DDP after an `evaluate()`."""
    parallel = torch.nn.parallel.DistributedDataParallel
    is_parallel = any(isinstance(part, parallel) for part in trainer.model_wrapped.modules())
    if trainer.args.world_size > 1 and not is_parallel:
        trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        trainer.model._is_accelerate_prepared = False
        trainer.model_wrapped = trainer.model


def _check(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise InvalidRequest(
            f"trainer must be a transformers.Trainer, not a {type(trainer).__name__}"
        )
    args = trainer.args
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled:
        raise InvalidRequest(
            "DeepSpeed and FSDP shard the gradients that the correction is added to; "
            "use torchrun alone"
        )
    if args.auto_find_batch_size:
        raise InvalidRequest(
            "auto_find_batch_size would start the training again in the middle of a round; "
            "set the batch size"
        )
    if any(isinstance(c, EarlyStoppingCallback) for c in trainer.callback_handler.callbacks):
        raise InvalidRequest(f"EarlyStoppingCallback {STOPS_EARLY}")
    if args.load_best_model_at_end:
        raise InvalidRequest(
            "load_best_model_at_end would pick one of this site's own checkpoints; "
            "turn it off, and create the job with keep_best"
        )


def _check_endless(trainer: Trainer) -> None:
    args = trainer.args
    if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
        return
    by_metric = args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
    if not (by_metric or args.lr_scheduler_type in _ENDLESS_SCHEDULES) or 0 < args.warmup_steps < 1:
        raise InvalidRequest(
            "the trainer's learning-rate schedule needs the job's length; give the job rounds=, or "
            "use lr_scheduler_type='constant' or 'constant_with_warmup' with whole warmup_steps"
        )


class _BatchesFrom:
    """A data loader's batches, from where the earlier rounds would have left them."""

    batch_sampler = None  # or `Trainer` would set its epoch directly

    def __init__(self, loader: Any, epochs: int, batches: int, user: UserState) -> None:
        self._loader, self._epochs, self._skipped = loader, epochs, batches
        self._user, self.is_at_end = user, False

    def set_epoch(self, epoch: int) -> None:
        sharded = getattr(getattr(self._loader, "batch_sampler", None), "batch_sampler", None)
        for part in (self._loader, sharded):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(self._epochs + epoch)

    def __iter__(self) -> Iterator[Any]:
        skipped, self._skipped = self._skipped, 0
        with self._user.same_random_state() if skipped else nullcontext():
            batches = enumerate(self._loader, 1)
            deque(islice(batches, skipped), 0)
        for count, batch in batches:
            self.is_at_end = count == len(self)
            yield batch

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
