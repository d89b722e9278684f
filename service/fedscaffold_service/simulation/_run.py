"""One simulated job, from its creation to its results."""

import copy
import random
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedscaffold import Client, Coordinator, Evaluation, InvalidRequest, Job, JobFailed
from fedscaffold._contract.checks import quoted, real_number
from fedscaffold._contract.manifest import Tensors
from fedscaffold_service.simulation._comparison import Metrics, Run
from fedscaffold_service.simulation._service import simulated_service
from fedscaffold_service.simulation._splits import count_rows
from fedscaffold_service.simulation._turns import Deadlocked, Turns
from fedscaffold_service.tensors.intake import Diverged

SiteFunction = Callable[[Client, Any], object]
# In simulated seconds, which pass only while everybody waits.
_PATIENCE = 3600.0


@dataclass(frozen=True, kw_only=True)
class Trial:
    model: Any
    site: SiteFunction
    shares: Mapping[str, Any]
    options: Mapping[str, Any]
    compression: Any = None
    seed: int
    evaluate: Callable[[Tensors], Any]
    evaluate_every: int
    drop_rate: float = 0.0
    refit: SiteFunction | None = None


def run_trial(setting: str, trial: Trial, on_round: Callable[[], None]) -> Run:
    run = Run(setting=setting, seed=trial.seed)
    _lead(trial, run, lambda lead: lead.run(on_round))
    return run


def check_trial(setting: str, trial: Trial) -> None:
    """Creates the job, and raises what the service finds wrong with it."""
    _lead(trial, Run(setting=setting, seed=trial.seed), _Lead.create_job)


def _lead(trial: Trial, run: Run, action: Callable[["_Lead"], object]) -> None:
    turns = Turns()

    def lead() -> None:
        with simulated_service(turns) as connect:
            action(_Lead(trial, turns, connect, run))

    turns.run(lead, _seed_of(trial.seed, 0))


class _Lead:
    """The coordinator's part."""

    def __init__(self, trial: Trial, turns: Turns, connect: Any, run: Run) -> None:
        self._trial, self._turns, self._connect, self._run = trial, turns, connect, run
        self._coordinator = Coordinator(connect(lambda: False))
        self._joining: set[str] = set()
        sites = len(trial.shares)
        self._defaults: dict[str, Any] = {
            "min_clients": sites,
            "min_sum_sites": min(sites, 3),
            "seed": trial.seed,
        }

    def create_job(self) -> tuple[Any, Job]:
        trial = self._trial
        is_instance = isinstance(trial.model, Mapping) or hasattr(trial.model, "state_dict")
        model = trial.model if is_instance else trial.model()
        if isinstance(model, Mapping):
            if trial.refit is not None:
                raise InvalidRequest("refit needs a PyTorch model")
            create_job: Any = Coordinator.create_job
        else:
            from fedscaffold.torch import create_job
        options = {**self._defaults, **trial.options}
        return model, create_job(self._coordinator, "simulation", model, **options)

    def run(self, on_round: Callable[[], None]) -> None:
        trial, run = self._trial, self._run
        model, job = self.create_job()
        options = job.status().options
        run.curve[0] = self._evaluate(job.weights())

        def on_model(number: int) -> None:
            if number % trial.evaluate_every == 0:
                run.curve[number] = self._evaluate(job.weights(number))
            on_round()

        if not self._train(job, trial.site, on_model):
            return
        last = job.status().model
        if last not in run.curve:
            run.curve[last] = self._evaluate(job.weights())
        run.results["last"] = run.curve[last]
        if options.averaging:
            run.results["average"] = self._evaluate(job.weights("average"))
        if trial.refit is not None:
            import fedscaffold.torch

            model = copy.deepcopy(model)
            weights = job.weights("average" if options.averaging else None)
            fedscaffold.torch.load(model, weights, local=(local := trial.options.get("local", ())))
            job = fedscaffold.torch.create_refit_job(
                self._coordinator,
                "refit",
                model,
                local=local,
                algorithm=options.algorithm,
                **self._defaults,
            )
            if self._train(job, trial.refit, lambda number: None):
                run.results["refitted"] = self._evaluate(job.weights())

    def _train(self, job: Job, site: SiteFunction, on_model: Callable[[int], None]) -> bool:
        """False if the job does not finish."""
        turns, run, options, number = self._turns, self._run, job.status().options, 0
        patience = _PATIENCE + 2 * options.presence_timeout
        # A site that gives sums brings its own weight, which need not be all its share's rows.
        needs_weight = options.weighting == "examples" and not options.sums
        self._joining = set(self._trial.shares)
        for place, (name, share) in enumerate(self._trial.shares.items(), 1):
            examples = count_rows(share) if needs_weight else None
            seed = _seed_of(self._trial.seed, place)
            turns.start_site(partial(self._site, job.name, name, examples, site, seed), seed)
        try:
            turns.give_up_at = turns.loop.now + patience
            for summary in job.watch():
                turns.give_up_at, number = turns.loop.now + patience, summary.number
                run.bytes_moved += summary.bytes_down + summary.bytes_up
                if number:  # a warm start makes no model
                    on_model(number)
            turns.join_sites()
        except Diverged as error:
            run.outcome, run.detail = "diverged", f"diverged in round {number + 1}: {error}"
        except JobFailed as error:
            # With no store to be corrupted, only an overflow fails a job that accepts failures.
            run.outcome = "diverged" if options.accept_failures else "failed"
            run.detail = str(error)
        except Deadlocked:
            turns.end_sites()
            run.outcome, run.detail = "failed", f"stalled, {job.status().detail}"
        turns.end_sites()
        return run.outcome == "finished"

    def _site(
        self, job: str, name: str, examples: int | None, function: SiteFunction, seed: int
    ) -> None:
        trial, dice = self._trial, random.Random(f"drops {seed}")
        connection = self._connect(lambda: dice.random() < trial.drop_rate)
        try:
            client = Client(
                connection, job=job, name=name, examples=examples, compression=trial.compression
            )
            with closing(client):
                # Else the last to join would lag a call behind, and share no transactions.
                self._joining.remove(name)
                self._turns.wait_until(lambda: not self._joining)
                function(client, trial.shares[name])
        except Exception as error:
            error.add_note(f"at site {name!r}, in setting {self._run.setting!r}, seed {trial.seed}")
            raise

    def _evaluate(self, weights: Tensors) -> Metrics:
        result = self._trial.evaluate(weights)
        if isinstance(result, Evaluation):
            result = {"loss": result.loss, **result.metrics}
        if not isinstance(result, Mapping) or not result:
            raise InvalidRequest(
                "evaluate must return metrics, as in {'accuracy': 0.9}, or an Evaluation, "
                f"not {quoted(result)}"
            )
        return {
            str(n): real_number(value, f"the metric {quoted(n)}") for n, value in result.items()
        }


def _seed_of(seed: int, place: int) -> int:
    return int(np.random.SeedSequence([seed, place]).generate_state(1)[0])
