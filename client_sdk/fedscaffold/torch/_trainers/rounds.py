"""A site's rounds for a trainer that owns the loop, and opens and closes them from its hooks."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.records import Evaluation
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.evaluator import Evaluator
from fedscaffold._site.folders import job_folder_name, site_folder
from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold.torch._arrays import to_tensor
from fedscaffold.torch._block.training import BlockOptions, Training
from fedscaffold.torch._model.description import hold_base
from fedscaffold.torch._model.loading import load
from fedscaffold.torch._model.names import first_names
from fedscaffold.torch._processes import Processes
from fedscaffold.torch._shared_rounds import SharedRound, SharedRounds, checked_client
from fedscaffold.torch._trainers.schedule import Schedule
from fedscaffold.torch._trainers.user_state import UserState

STOPS_EARLY = (
    "would stop this site while the job goes on; "
    "remove it, and end the job from the coordinator with job.finish()"
)
_COUNTERS = (
    *("epoch", "step", "global_step", "num_tokens", "num_input_tokens_seen", "total_flos"),
    *("train_runtime", "train_tokens_per_second"),
)
_METRICS_BYTES, _NAME_BYTES = 8000, 240  # with room for the scores of a site's own statistics


class TrainerRounds:
    """A site's rounds, which a trainer's hooks fetch, begin and submit.

    Attributes:
        round: The one that `fetch` gave, until it is submitted.
    """

    def __init__(
        self,
        client: Client | None,
        model: torch.nn.Module,
        processes: Processes,
        options: BlockOptions,
        user: UserState,
        validate: Callable[[], Evaluation | None] | None,
    ) -> None:
        self.round: SharedRound | None = None
        self._client, self._model, self._processes = client, model, processes
        self._options, self._user, self._validate = options, user, validate
        processes.from_first(lambda: hold_base(checked_client(client), model))
        self._rates_dir = processes.from_first(lambda: _rates_dir(checked_client(client)))
        self._rounds = SharedRounds(client, processes, self._evaluate if validate else None)
        self._open: tuple[Training, Schedule] | None = None
        self._last_schedule: Schedule | None = None
        self._is_over = False

    @property
    def earlier_rounds(self) -> int:
        """The number of rounds before this one. A warm start trains as round 1 does."""
        return 0 if self.round is None else max(self.round.number - 1, 0)

    def fetch(self) -> SharedRound | None:
        """Fetches the next round, and evaluates the job's model on the way."""
        self.round = None if self._is_over else next(self._rounds, None)
        self._is_over = self.round is None
        return self.round

    def begin(self, optimizers: Sequence[Any], schedule: Schedule) -> None:
        for optimizer in optimizers:
            if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
                raise InvalidRequest(
                    f"{type(optimizer).__name__} keeps its own copy of the weights, "
                    "which would undo the job's; use an optimizer with a schedule"
                )
        # A trainer builds a new scheduler on each run, and a job may take several runs.
        if schedule is not self._last_schedule:
            self._resume(schedule)
        schedule.move_to(self.earlier_rounds)
        block = Training(self.round, self._model, optimizers, self._options)
        self._open = block.__enter__(), schedule

    def submit(self, examples: int | None, metrics: Mapping[str, float]) -> None:
        if self._open is None:
            raise WrongState("no round has begun")
        run, schedule = self._open
        run.report(examples=examples, metrics=_reportable(metrics))
        self._open = self.round = None
        run.__exit__(None, None, None)
        self._last_schedule = schedule
        schedule.count_round()
        if (state_dir := self._options.state_dir) is not None:
            schedule.save(state_dir, self._user, self._processes)
        elif self._processes.is_first:
            try:
                schedule.save_rates(self._rates_dir)
            except OSError as error:
                warnings.warn(
                    f"a restart would lose the rates that your hooks set, since {self._rates_dir} "
                    f"cannot be written ({error.strerror}); give another folder as state_dir",
                    stacklevel=1,
                )

    def check_no_round_is_open(self) -> None:
        if self._open is not None and self.round is not None:
            raise WrongState(
                f"the trainer stopped in round {self.round.number}, before the round's steps were "
                "done, so nothing was submitted; did a callback stop it, or its data run out?"
            )

    def abandon(self) -> None:
        """Takes the hooks off the optimizers, if a round is open, and submits nothing."""
        if self._open is not None:
            (run, _), self._open = self._open, None
            error = WrongState("the trainer stopped")
            run.__exit__(type(error), error, None)

    def load_last_model(self) -> None:
        """Loads the result with the statistics that the client chooses. Checks local tensors."""
        weights: Tensors = {}
        evaluator = Evaluator()

        def fetch() -> None:
            nonlocal evaluator
            client = checked_client(self._client)
            evaluator = parts_of(client).evaluator
            if self._options.state_dir is not None:
                evaluator.statistics.keep_in(self._options.state_dir)
            fetched = parts_of(client).calls.fetch_model(client.name, None)
            weights.update(evaluator.statistics.for_site(fetched))

        self._processes.from_first(fetch)
        with evaluator.running():
            self._load(self._processes.share_arrays(weights))

    def _resume(self, schedule: Schedule) -> None:
        if (state_dir := self._options.state_dir) is not None:
            schedule.resume(state_dir, self._user, self._processes)
        # `Path.exists` would raise in a home that this user may not read.
        elif schedule.is_by_hand and self._processes.from_first(
            lambda: os.path.exists(self._rates_dir)
        ):
            schedule.resume(self._rates_dir, self._user, self._processes)

    def _evaluate(self, weights: Tensors) -> Evaluation | None:
        self._load(weights)
        with self._user.same_random_state(), _swap_refused(self._model, weights):
            result = None if self._validate is None else self._validate()
        return result and replace(result, metrics=_reportable(result.metrics))

    def _load(self, weights: Tensors) -> None:
        # The block checks which tensors are local, so `load` need not warn of any.
        load(self._model, weights, local=["*"], state_dir=self._options.state_dir)


@contextmanager
def replaced(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes for a while. A method that they hide comes back from its class."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            if name in vars(target):
                stack.callback(setattr, target, name, vars(target)[name])
            else:
                stack.callback(delattr, target, name)
            setattr(target, name, value)
        yield


def numbers_in(logged: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among what a trainer has logged, which may also be text, lists or images."""
    return {
        name: float(value)
        for name, value in logged.items()
        if isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1)
    }


def _rates_dir(client: Client) -> Path:
    job = job_folder_name(str(parts_of(client).evaluator.owner))
    return site_folder(client.name, client.state_dir) / "rates" / job


def _reportable(logged: Mapping[str, float]) -> dict[str, float]:
    """What a trainer has logged, less its counters, and cut to what a service takes by default."""
    kept, room = {}, _METRICS_BYTES
    names = [name for name in logged if name not in _COUNTERS]
    for name in sorted(names, key=len):  # one for each layer has a long name
        if (size := len(name.encode())) <= min(room - 8, _NAME_BYTES):
            kept[name], room = logged[name], room - size - 8
    if len(kept) < len(names):
        warnings.warn(
            "the trainer logs more than a job's history takes, so that leaves out the values "
            "with the longest names",
            stacklevel=1,
        )
    return kept


@contextmanager
def _swap_refused(model: torch.nn.Module, weights: Tensors) -> Iterator[None]:
    """Checks that the first layer that an evaluation runs still has the job's weights."""
    names, is_checked = first_names(model), False

    def check(layer: torch.nn.Module, _: object) -> None:
        nonlocal is_checked
        if torch.compiler.is_compiling() or is_checked:
            return
        is_checked = True
        for parameter in layer.parameters(recurse=False):
            sent = weights.get(names.get(id(parameter), ""))
            if (
                sent is not None
                and parameter.requires_grad
                and not parameter.equal(to_tensor(sent).to(parameter))
            ):
                raise InvalidRequest(
                    "the validation puts other weights in place of the job's, so its loss would "
                    "not be the job's; move that swap to a callback, or remove it and create the "
                    "job with averaging="
                )

    with ExitStack() as stack:
        for layer in model.modules():
            is_trained = any(p.requires_grad for p in layer.parameters(recurse=False))
            if is_trained and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(check))
        yield
