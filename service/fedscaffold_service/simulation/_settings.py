"""Runs each named setting and each baseline with every seed."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fedscaffold import InvalidRequest, Policy
from fedscaffold._contract.checks import checked_name, quoted, real_number, whole_number
from fedscaffold._contract.compression import checked_compression
from fedscaffold_service.simulation._comparison import Comparison, Run, mean_curve, mean_of_runs
from fedscaffold_service.simulation._fresh_start import first_models
from fedscaffold_service.simulation._run import SiteFunction, Trial, run_trial
from fedscaffold_service.simulation._splits import pooled
from fedscaffold_service.simulation._turns import seeding_torch

Shares = list[Any] | Mapping[str, Any]

_BASELINES = ("pooled", "local")
_USUAL_ROUNDS = 10  # of a study, for the progress bar
# A site that trains alone has no use for the others.
_KEPT_IN_BASELINES = ("buffers", "frozen", "tied", "local", "rounds", "config", "sums")
_ABOUT_SITES = ("sites", "min_clients", "min_sum_sites", "secure_aggregation")


def simulate(
    model: Any,
    site: SiteFunction,
    sites: Shares | Callable[[int], Shares],
    settings: Mapping[str, Mapping[str, Any]],
    *,
    evaluate: Callable[[Any], Any] | None = None,
    seeds: int | Iterable[int] = 3,
    baselines: Iterable[str] = _BASELINES,
    refit: SiteFunction | None = None,
    refit_options: Mapping[str, Any] | None = None,
    drop_rate: float = 0.0,
    evaluate_every: int = 1,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Runs each setting as a job in this process, with the service's own code.

    Args:
        model: A PyTorch module or a dict of arrays, or a function that makes one for each seed.
            For a study it is the estimator, which a setting's "estimator" replaces.
        site: What a real site runs, as `site(client, data)`.
        sites: Each site's data, in a list or by name; or a function from a seed to those.
        settings: By name, arguments of `create_job`, and the sites' `compression`. One named as a
            baseline changes that baseline.
        evaluate: Takes a model's weights or a study's pipeline, and gives a dict of metrics or an
            `Evaluation`. What the sites evaluate themselves is shown too, as "sites/loss".
        seeds: How many, counted from 0, or which.
        baselines: "pooled" trains one site on all the data, and "local" each site alone.
        refit: A site's function for a job that then refits the last layer.
        refit_options: Arguments of `create_refit_job`, such as `loss`.
        drop_rate: The chance that a site fails a round that it is asked for. Rounds then
            need only a majority, unless a setting says otherwise.
        evaluate_every: Rounds between the points of the plot.
        options: What all the settings share, such as `rounds`. A setting's `config` adds to it.
    """
    from rich import progress as bars

    for name, function in (("site", site), ("evaluate", evaluate), ("refit", refit)):
        if not callable(function) and (function is not None or name == "site"):
            raise InvalidRequest(f"{name} must be a function, not {quoted(function)}")
    if refit_options and not (refit and isinstance(refit_options, Mapping)):
        raise InvalidRequest("refit_options must be a dict, and needs refit")
    if "seed" in options:
        raise InvalidRequest(f"give seeds=[{quoted(options['seed'])}] rather than seed")
    chosen = _seeds(seeds)
    if not 0 <= real_number(drop_rate, "drop_rate") < 1:
        raise InvalidRequest(f"drop_rate must be at least 0 and below 1, not {quoted(drop_rate)}")
    whole_number(evaluate_every, "evaluate_every", 1)
    models = first_models(model, chosen)
    plans = _plans(settings, baselines or (), options, is_study=models[chosen[0]].is_study)
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    bar = bars.Progress(
        *columns,
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        disable=not progress,
        transient=True,
    )
    runs = []
    with bar:
        advance = partial(bar.advance, task := bar.add_task(""))
        for done, seed in enumerate(chosen):
            shares = _named(sites(seed) if callable(sites) else sites)
            usual = Trial(
                model=models[seed],
                site=site,
                shares=shares,
                options={},
                seed=seed,
                evaluate=evaluate,
                evaluate_every=evaluate_every,
                drop_rate=drop_rate,
                refit=refit,
                refit_options=refit_options or {},
            )
            trials = {name: _trials(name, plan, usual) for name, plan in plans.items()}
            if not done:  # all of them before the first run, which may take hours
                for name, each in trials.items():
                    _check(name, each[0])
            rounds = sum(
                t.options.get("rounds", _USUAL_ROUNDS) for ts in trials.values() for t in ts
            )
            bar.update(task, completed=done * rounds, total=len(chosen) * rounds)
            for name, each in trials.items():
                bar.update(task, description=f"{name}, seed {seed}")
                parts = [seeding_torch(partial(run_trial, name, trial, advance)) for trial in each]
                runs.append(_baseline_of(parts) if name in _BASELINES else parts[0])
    return Comparison(sorted(runs, key=lambda run: list(plans).index(run.setting)))


def _plans(
    settings: Mapping[str, Mapping[str, Any]],
    baselines: Iterable[str],
    shared: Mapping[str, Any],
    *,
    is_study: bool,
) -> dict[str, dict[str, Any]]:
    if not isinstance(settings, Mapping) or not all(
        isinstance(each, Mapping) for each in settings.values()
    ):
        raise InvalidRequest(
            "settings must map names to options, as in {'FedAvg': {'algorithm': 'fedavg'}}"
        )
    is_many = isinstance(baselines, Iterable) and not isinstance(baselines, str)
    wanted = list(baselines) if is_many else [baselines]
    if unknown := [name for name in wanted if name not in _BASELINES]:
        raise InvalidRequest(f"a baseline is 'pooled' or 'local', not {quoted(unknown[0])}")
    plans = {
        checked_name(name, "setting"): _merged(shared, options)
        for name, options in settings.items()
        if name not in _BASELINES
    }
    first = next(iter(plans.values()), shared)
    alone = {name: first[name] for name in _KEPT_IN_BASELINES if name in first}
    alone["algorithm"] = "fedavg"
    if is_study:
        alone = {name: value for name, value in first.items() if name not in _ABOUT_SITES}
    for name in _BASELINES:
        if name in wanted or name in settings:
            plans[name] = _merged(alone, settings.get(name, {}))
    if not plans:
        raise InvalidRequest("there is no setting and no baseline to run")
    return plans


def _merged(usual: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**usual, **own}
    if isinstance(usual.get("config"), Mapping) and isinstance(own.get("config"), Mapping):
        merged["config"] = {**usual["config"], **own["config"]}
    return merged


def _check(name: str, trial: Trial) -> None:
    try:
        checked_compression(trial.compression)
        run_trial(name, trial, None)
    except InvalidRequest as error:
        is_unknown = re.fullmatch("there is no option [^;]*", str(error))
        advice = "; put what a site's function reads in 'config', and give drop_rate to simulate"
        hint = advice if is_unknown else ""
        raise type(error)(f"setting {name!r}: {error}{hint}") from None


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(whole_number(seeds, "seeds", 1)))
    if not (chosen := [whole_number(seed, "a seed", 0) for seed in seeds]):
        raise InvalidRequest("seeds is empty")
    return chosen


def _named(shares: Shares) -> dict[str, Any]:
    if not isinstance(shares, list | Mapping) or not shares:
        raise InvalidRequest(
            "sites must be a list or a dict with each site's data, as split_evenly gives"
        )
    if isinstance(shares, list):
        return {f"site-{number}": share for number, share in enumerate(shares)}
    named = {checked_name(str(name), "site"): share for name, share in shares.items()}
    if len(named) < len(shares):
        raise InvalidRequest("two sites have names that differ only in their spaces")
    return named


def _trials(name: str, plan: Mapping[str, Any], usual: Trial) -> list[Trial]:
    options = dict(plan)
    trial = replace(usual, compression=options.pop("compression", None), options=options)
    if name not in _BASELINES:
        return [trial]
    # Nothing would leave a site that trains alone.
    trial = replace(trial, drop_rate=0.0, refit=None, policy=Policy(min_cell=1))
    if name == "pooled":
        try:
            return [replace(trial, shares={name: pooled([*trial.shares.values()], trial.seed)})]
        except InvalidRequest as error:
            raise InvalidRequest(f"{error}; or leave 'pooled' out of baselines") from None
    return [replace(trial, shares={site: share}) for site, share in trial.shares.items()]


def _baseline_of(parts: list[Run]) -> Run:
    """The mean of sites that each trained alone, and so would move no bytes."""
    sites = {name: metrics for run in parts for name, metrics in run.sites.items()}
    if stopped := [run for run in parts if run.outcome != "finished"]:
        return replace(stopped[0], bytes_moved=0, sites=sites)
    examples = [run.examples for run in parts]
    results = {
        model: mean_of_runs([run.results[model] for run in parts], examples)
        for model in parts[0].results
    }
    means = replace(parts[0], curve=mean_curve(parts, examples), results=results, sites=sites)
    return replace(means, examples=sum(examples), bytes_moved=0)
