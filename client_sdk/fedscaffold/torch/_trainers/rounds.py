"""A site's rounds for a trainer that owns the loop, and opens and closes them from its hooks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import torch

from fedscaffold._contract.equations import mean_metric
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.records import Evaluation
from fedscaffold._site.client import Client, parts_of
from fedscaffold._site.evaluator import Evaluator
from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold.torch._block.training import BlockOptions, Training
from fedscaffold.torch._model.loading import load
from fedscaffold.torch._processes import Processes
from fedscaffold.torch._shared_rounds import SharedRound, SharedRounds, checked_client
from fedscaffold.torch._trainers.schedule import Schedule

STOPS_EARLY = (
    "would stop this site while the job goes on; "
    "remove it, and end the job from the coordinator with job.finish()"
)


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
        validate: Callable[[], Evaluation | None] | None,
    ) -> None:
        self.round: SharedRound | None = None
        self._client, self._model, self._processes = client, model, processes
        self._options, self._validate = options, validate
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
        state_dir = self._options.state_dir
        # A trainer builds a new scheduler on each run, and a job may take several runs.
        if state_dir is not None and schedule is not self._last_schedule:
            saved = self._processes.from_first(lambda: schedule.read(state_dir))
            if saved is not None:
                schedule.resume(saved)
        schedule.move_to(self.earlier_rounds)
        block = Training(self.round, self._model, optimizers, self._options)
        self._open = block.__enter__(), schedule

    def submit(self, examples: int | None, metrics: Mapping[str, float]) -> None:
        if self._open is None:
            raise WrongState("no round has begun")
        run, schedule = self._open
        run.report(examples=examples, metrics=metrics)
        self._open = self.round = None
        run.__exit__(None, None, None)
        self._last_schedule = schedule
        schedule.count_round()
        if (state_dir := self._options.state_dir) is not None:
            self._processes.from_first(lambda: schedule.save(state_dir))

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
            weights.update(client.weights())

        self._processes.from_first(fetch)
        with evaluator.running():
            self._load(self._processes.share_arrays(weights))

    def _evaluate(self, weights: Tensors) -> Evaluation | None:
        self._load(weights)
        # A data loader draws a seed, which would shift the training's dropout and shuffling.
        with torch.random.fork_rng(devices=[]):
            return None if self._validate is None else self._validate()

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


def weighted_means(parts: Iterable[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Each name's mean over the parts that have it."""
    terms = defaultdict(list)
    for weight, values in parts:
        for name, value in values.items() if weight else ():
            terms[name].append((weight, value))
    return {name: mean_metric(each) for name, each in terms.items()}
