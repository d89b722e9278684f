"""One simulated job, from its creation to its results."""

import random
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fedscaffold import (
    Client,
    Coordinator,
    Evaluation,
    InvalidOption,
    InvalidRequest,
    Job,
    JobFailed,
)
from fedscaffold._contract.checks import quoted, real_number
from fedscaffold._contract.manifest import Tensors
from fedscaffold_service.simulation._comparison import Metrics, Run
from fedscaffold_service.simulation._fresh_start import FirstModel, own_copy
from fedscaffold_service.simulation._generators import seed_of
from fedscaffold_service.simulation._participation import Participation
from fedscaffold_service.simulation._service import simulated_service
from fedscaffold_service.simulation._splits import count_rows
from fedscaffold_service.simulation._turns import Deadlocked, Turns
from fedscaffold_service.tensors.intake import Diverged

SiteFunction = Callable[[Client, Any], object]
# In simulated seconds, which pass only while everybody waits.
_PATIENCE = 3600.0


@dataclass(frozen=True, kw_only=True)
class Trial:
    model: FirstModel
    site: SiteFunction
    shares: Mapping[str, Any]
    options: Mapping[str, Any]
    compression: Any = None
    seed: int
    evaluate: Callable[[Tensors], Any]
    evaluate_every: int
    drop_rate: float = 0.0
    refit: SiteFunction | None = None
    refit_options: Mapping[str, Any] = field(default_factory=dict)


def run_trial(setting: str, trial: Trial, on_round: Callable[[], None]) -> Run:
    run = Run(setting=setting, seed=trial.seed)
    _lead(trial, run, lambda lead: lead.run(on_round))
    return run


def check_trial(setting: str, trial: Trial) -> None:
    """Creates the jobs, and raises what the service finds wrong with them."""
    _lead(trial, Run(setting=setting, seed=trial.seed), _Lead.check)


def _lead(trial: Trial, run: Run, action: Callable[["_Lead"], object]) -> None:
    turns = Turns()

    def lead() -> None:
        with simulated_service(turns) as connect:
            action(_Lead(trial, turns, connect, run))

    turns.run(lead, seed_of(trial.seed, 0))


class _Lead:
    """The coordinator's part."""

    def __init__(self, trial: Trial, turns: Turns, connect: Any, run: Run) -> None:
        self._trial, self._turns, self._connect, self._run = trial, turns, connect, run
        self._coordinator = Coordinator(connect(lambda: False))
        self._joining: set[str] = set()
        self._participation = Participation(())
        sites = len(trial.shares)
        self._defaults: dict[str, Any] = {
            "min_clients": sites,
            "min_sum_sites": min(sites, 3),
            "seed": trial.seed,
        }

    def check(self) -> None:
        job = self._create_job()
        if self._trial.refit is not None:
            self._create_refit_job(job)

    def run(self, on_round: Callable[[], None]) -> None:
        trial, run, job = self._trial, self._run, self._create_job()
        run.curve[0] = self._evaluate(job.weights())

        def on_model(number: int) -> None:
            if number % trial.evaluate_every == 0:
                run.curve[number] = self._evaluate(job.weights(number))
            on_round()

        if not self._train(job, trial.site, on_model):
            return
        status = job.status()
        last = status.model
        if last not in run.curve:
            run.curve[last] = self._evaluate(job.weights())
        run.results["last"] = run.curve[last]
        if status.options.averaging:
            run.results["average"] = self._evaluate(job.weights("average"))
        if trial.refit is not None:
            job = self._create_refit_job(job)
            if self._train(job, trial.refit, lambda number: None):
                run.results["refitted"] = self._evaluate(job.weights())

    def _create_job(self) -> Job:
        trial = self._trial
        if isinstance(model := trial.model.restored(), Mapping):
            if trial.refit is not None:
                raise InvalidRequest("refit needs a PyTorch model")
            create_job: Callable[..., Job] = Coordinator.create_job
        else:
            from fedscaffold.torch import create_job
        options = {**self._defaults, **trial.options}
        return self._able_to_end(create_job(self._coordinator, "simulation", model, **options))

    def _create_refit_job(self, trained: Job) -> Job:
        from fedscaffold.torch import create_refit_job, load

        trial, options = self._trial, trained.status().options
        model, local = trial.model.restored(), trial.options.get("local", ())
        usual = {**self._defaults, "algorithm": options.algorithm, "local": local}
        try:
            load(model, trained.weights("average" if options.averaging else None), local=local)
            chosen = {**usual, **trial.refit_options}
            return self._able_to_end(create_refit_job(self._coordinator, "refit", model, **chosen))
        except InvalidRequest as error:
            raise type(error)(f"the refit (see refit_options): {error}") from None
        finally:
            trial.model.restored()

    def _able_to_end(self, job: Job) -> Job:
        options, sites = job.status().options, len(self._trial.shares)
        if options.manual or not options.rounds:
            raise InvalidOption("a simulated job needs rounds, and cannot be manual")
        if options.min_clients > sites:
            raise InvalidOption(
                f"min_clients is {options.min_clients}, but there are {sites} sites"
            )
        return job

    def _train(self, job: Job, site: SiteFunction, on_model: Callable[[int], None]) -> bool:
        """False if the job does not finish."""
        turns, run, options = self._turns, self._run, job.status().options
        patience = _PATIENCE + 2 * options.presence_timeout
        # A site that gives sums brings its own weight, which need not be all its share's rows.
        needs_weight = options.weighting == "examples" and not options.sums
        self._joining = set(self._trial.shares)
        self._participation = Participation(self._trial.shares)
        for place, (name, share) in enumerate(self._trial.shares.items(), 1):
            examples = count_rows(share) if needs_weight else None
            seed = seed_of(self._trial.seed, place)
            turns.start_site(partial(self._site, job.name, name, examples, site, seed), seed)
        try:
            turns.give_up_at = turns.loop.now + patience
            for summary in job.watch():
                turns.give_up_at = turns.loop.now + patience
                run.bytes_moved += summary.bytes_down + summary.bytes_up
                self._participation.add(summary)
                if summary.number:  # a warm start makes no model
                    on_model(summary.number)
            turns.join_sites()
            gaps = self._participation.gaps(job.name)
            run.detail = "; ".join(filter(None, [run.detail, *gaps]))
        except Diverged as error:
            run.outcome = "diverged"
            run.detail = f"diverged in round {self._participation.latest_round + 1}: {error}"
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
                function(client, own_copy(trial.shares[name]))
                self._participation.leave(name)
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
