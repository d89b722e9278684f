"""One simulated job, from its creation to its results."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from fedscaffold import (
    Client,
    Coordinator,
    Evaluation,
    InvalidOption,
    InvalidRequest,
    Job,
    JobFailed,
    JobOptions,
    ModelEvaluation,
    Policy,
    RoundSummary,
)
from fedscaffold._contract.checks import listed, quoted, real_number
from fedscaffold._contract.corrected import notice_of
from fedscaffold._contract.records import ModelChoice
from fedscaffold._tooling import manifest_of
from fedscaffold_service.simulation._comparison import SITES, Metrics, Run
from fedscaffold_service.simulation._fresh_start import FirstModel, own_copy
from fedscaffold_service.simulation._service import DROPPED, simulated_service
from fedscaffold_service.simulation._splits import count_rows
from fedscaffold_service.simulation._turns import Deadlocked, Turns, seed_of
from fedscaffold_service.tensors.upload import Diverged

SiteFunction = Callable[[Client, Any], object]
# In simulated seconds, which pass only while everybody waits.
_STALL_SECONDS = 3600.0


@dataclass(frozen=True, kw_only=True)
class Trial:
    model: FirstModel
    site: SiteFunction
    shares: Mapping[str, Any]
    options: Mapping[str, Any]
    compression: Any = None
    policy: Policy | None = None
    seed: int
    evaluate: Callable[[Any], Any] | None
    evaluate_every: int
    drop_rate: float = 0.0
    refit: SiteFunction | None = None
    refit_options: Mapping[str, Any] = field(default_factory=dict)


def run_trial(setting: str, trial: Trial, on_round: Callable[[], None] | None) -> Run:
    """Without `on_round`, it only creates the jobs, and raises what is wrong with them."""
    turns, run = Turns(), Run(setting=setting, seed=trial.seed)

    def lead() -> None:
        with simulated_service(turns) as connect:
            _Lead(trial, turns, connect, run).run(on_round)

    turns.run(lead, seed_of(trial.seed, 0))
    if run.outcome == "finished" and (why := next(_signs_of_divergence(run), "")):
        run.outcome, run.detail = "diverged", why
    return run


def _signs_of_divergence(run: Run) -> Iterator[str]:
    """A loss that is not finite, or a result with no metric that is. A precision may be NaN."""
    for model, metrics in (run.curve | run.results).items():
        is_lost = model in run.results and not any(map(math.isfinite, metrics.values()))
        for name, value in metrics.items():
            if not math.isfinite(value) and (is_lost or "loss" in name):
                yield f"{name} is {value} for model {model!r}"


class _Lead:
    """The coordinator's part."""

    def __init__(self, trial: Trial, turns: Turns, connect: Any, run: Run) -> None:
        self._trial, self._turns, self._connect, self._run = trial, turns, connect, run
        self._coordinator = Coordinator(connect(lambda: False, trial.seed))
        self._joining: set[str] = set()
        self._participation, self._bytes_moved, self._drop_rate = Participation(()), 0, 0.0
        sites = len(trial.shares)
        self._defaults: dict[str, Any] = {
            "sites": list(trial.shares),
            "min_clients": 1 if sites == 1 else None,
            "min_sum_sites": min(sites, 3),
            "seed": trial.seed,
        }

    def run(self, on_round: Callable[[], None] | None) -> None:
        trial, run, job = self._trial, self._run, self._create_job()
        if on_round is None:
            if trial.refit is not None:
                self._create_refit_job(job)
            return
        options = job.status().options
        if manifest_of(job).uncorrected and not trial.options.get("corrected"):
            run.notes.append(f"it {notice_of(options.corrected or ())}")
        if trial.evaluate and trial.options.get("local"):
            run.notes.append(f"evaluate gets no local tensors, so compare it by {SITES!r} metrics")

        def on_model(number: int) -> None:
            if number % trial.evaluate_every == 0:
                run.curve[number] = self._evaluate(job, number)
            on_round()

        run.curve[0] = self._evaluate(job, 0)
        has_finished = self._train(job, trial.site, on_model)
        run.bytes_moved, last = self._bytes_moved, job.status().model
        if has_finished and not run.curve.get(last):
            run.curve[last] = self._evaluate(job, last)
        at_sites = {each.model: each for each in job.evaluations()}
        for number, metrics in run.curve.items():
            metrics.update(_of_sites(at_sites.get(number)))
        if not has_finished:
            return
        central = {name: value for name, value in run.curve[last].items() if SITES not in name}
        members = at_sites[last].members if last in at_sites else {}
        run.sites = {name: central | _of_sites(members.get(name)) for name in trial.shares}
        run.results["last"] = run.curve[last]
        run.examples = at_sites[last].examples if last in at_sites else 0
        if not run.results["last"]:
            run.notes.append("nothing was scored; give evaluate to simulate or to client.rounds")
        if options.averaging:
            run.results["average"] = self._final_metrics(job, average=True)
        if trial.refit is not None:
            job = self._create_refit_job(job)
            if self._train(job, trial.refit, lambda number: None):
                run.results["refitted"] = self._final_metrics(job, average=False)
            run.refit_bytes_moved = self._bytes_moved

    def _create_job(self) -> Job:
        trial = self._trial
        model, options = trial.model.restored(), {**self._defaults, **trial.options}
        if trial.refit is not None and (trial.model.is_study or isinstance(model, Mapping)):
            raise InvalidRequest("refit needs a PyTorch model")
        create_job: Callable[..., Job] = Coordinator.create_job
        if trial.model.is_study:
            from fedscaffold.sklearn import create_job

            if "features" not in options:
                raise InvalidRequest("a study needs features, the names of its columns")
            del options["seed"]  # it samples no site
            model = options.pop("estimator", model)
        elif not isinstance(model, Mapping):
            from fedscaffold.torch import create_job
        has_rule = any(options.get(each) for each in ("quorum", "round_timeout", "fixed_members"))
        has_rule |= trial.model.is_study
        if trial.drop_rate and not has_rule and options.get("fraction", 1) == 1:
            options["quorum"] = len(trial.shares) // 2 + 1  # else a round would wait for them all
        return self._checked_job(create_job(self._coordinator, "simulation", model, **options))

    def _create_refit_job(self, trained: Job) -> Job:
        from fedscaffold.torch import create_refit_job, load

        trial, options = self._trial, trained.status().options
        model, local = trial.model.restored(), trial.options.get("local", ())
        usual = {**self._defaults, "local": local}
        try:
            load(model, trained.weights("average" if options.averaging else None), local=local)
            chosen = {**usual, **trial.refit_options}
            return self._checked_job(create_refit_job(self._coordinator, "refit", model, **chosen))
        except InvalidRequest as error:
            raise type(error)(f"the refit (see refit_options): {error}") from None
        finally:
            trial.model.restored()

    def _checked_job(self, job: Job) -> Job:
        options, sites = job.status().options, len(self._trial.shares)
        if options.manual or not options.rounds:
            raise InvalidOption("a simulated job needs rounds, and cannot be manual")
        if (options.min_clients or 0) > sites:
            raise InvalidOption(
                f"min_clients is {options.min_clients}, but there are {sites} sites"
            )
        return job

    def _train(self, job: Job, site: SiteFunction, on_model: Callable[[int], None]) -> bool:
        """Runs the sites until the job ends. False if it does not finish."""
        turns, run, options = self._turns, self._run, job.status().options
        stall_seconds = _STALL_SECONDS + 2 * options.presence_timeout
        weights = _weights_of(self._trial.shares, options)
        # A job with fixed members would only ask again.
        self._bytes_moved, self._drop_rate = 0, self._trial.drop_rate * (not options.fixed_members)
        self._joining = set(self._trial.shares)
        self._participation = Participation(self._trial.shares)
        for place, name in enumerate(self._trial.shares, 1):
            seed = seed_of(self._trial.seed, place)
            turns.start_site(
                partial(self._site, job.name, name, weights.get(name), site, seed), seed
            )
        try:
            turns.give_up_at = turns.loop.now + stall_seconds
            for summary in job.watch():
                turns.give_up_at = turns.loop.now + stall_seconds
                self._bytes_moved += summary.bytes_down + summary.bytes_up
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
            # With no store to be corrupted, only divergence fails a job that accepts failures.
            run.outcome = "diverged" if options.accept_failures else "failed"
            run.detail = str(error)
        except InvalidRequest as error:
            # A site alone may lack what a study needs, such as a row of each class.
            if not (self._trial.model.is_study and run.setting == "local"):
                raise
            run.outcome = "failed"
            run.detail = f"{listed(self._trial.shares)} has no model: {error}"
        except Deadlocked:
            turns.end_sites()
            run.outcome, run.detail = "failed", f"stalled, {job.status().detail}"
        turns.end_sites()
        return run.outcome == "finished"

    def _site(
        self, job: str, name: str, examples: int | None, function: SiteFunction, seed: int
    ) -> None:
        trial, dice = self._trial, random.Random(f"drops {seed}")
        connection = self._connect(lambda: dice.random() < self._drop_rate, seed)
        try:
            own: dict[str, Any] = {
                "name": name,
                "examples": examples,
                "compression": trial.compression,
                "policy": trial.policy,
            }
            with (
                TemporaryDirectory(prefix="fedscaffold-") as folder,
                closing(Client(connection, job=job, state_dir=folder, **own)) as client,
            ):
                # Else the last to join would lag a call behind, and share no transactions.
                self._joining.remove(name)
                self._turns.wait_until(lambda: not self._joining)
                function(client, own_copy(trial.shares[name]))
                self._participation.leave(name)
        except Exception as error:
            error.add_note(f"at site {name!r}, in setting {self._run.setting!r}, seed {trial.seed}")
            raise

    def _final_metrics(self, job: Job, *, average: bool) -> Metrics:
        last = job.status().model
        at_sites = {each.model: each for each in job.evaluations(average=average)}.get(last)
        return self._evaluate(job, "average" if average else last) | _of_sites(at_sites)

    def _evaluate(self, job: Job, model: ModelChoice) -> Metrics:
        if self._trial.evaluate is None:
            return {}
        if not self._trial.model.is_study:
            result = self._trial.evaluate(job.weights(model))
        elif (status := job.status()).state == "finished" and model == status.model:
            from fedscaffold.sklearn import fitted

            result = self._trial.evaluate(fitted(job))
        else:
            return {}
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


def _of_sites(evaluation: ModelEvaluation | Evaluation | None) -> Metrics:
    metrics = {"loss": evaluation.loss, **evaluation.metrics} if evaluation else {}
    return {SITES + name: value for name, value in metrics.items() if value is not None}


def _weights_of(shares: Mapping[str, Any], options: JobOptions) -> dict[str, int]:
    """Each site's rows. A site may bring its own weight instead, with its sums or its update."""
    if options.sums or options.weighting == "uniform":
        return {}
    try:
        return {name: rows for name, share in shares.items() if (rows := count_rows(share))}
    except InvalidRequest:
        if options.weighting == "examples":
            raise
        return {}


class Participation:
    """Notes which sites a job finished without, since its results would not show that."""

    def __init__(self, sites: Iterable[str]) -> None:
        self.latest_round = 0
        self._sites = list(sites)
        self._counted_in: dict[str, int] = {}
        self._left_after: dict[str, int] = {}
        self._failed: set[str] = set()

    def add(self, summary: RoundSummary) -> None:
        self.latest_round = summary.number
        for name, part in summary.participants.items():
            if part.outcome == "counted":
                self._counted_in[name] = summary.number
            elif part.outcome == "failed" and part.reason != DROPPED:
                self._failed.add(name)

    def leave(self, site: str) -> None:
        self._left_after[site] = self.latest_round

    def gaps(self, job: str) -> list[str]:
        """Says whom the job did without, once it has finished and its sites have left."""
        sites: dict[str, list[str]] = {}
        for site in self._sites:
            if site not in self._counted_in:
                sites.setdefault(f"had no update counted in the {job}", []).append(site)
            elif max(self._counted_in[site], self._left_after[site]) < self.latest_round:
                sites.setdefault(f"left the {job} early", []).append(site)
            elif site in self._failed:
                sites.setdefault(f"failed rounds of the {job}", []).append(site)
        return [f"{listed(names)} {what}" for what, names in sites.items()]
