"""What a simulation found, as records, a table and a plot."""

import html
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product, starmap, zip_longest
from pathlib import Path
from typing import Literal

from fedscaffold._contract.equations import mean_metric
from fedscaffold_service.report.amounts import byte_size, number
from fedscaffold_service.report.charts import Chart, charts_saved_to, picture_of

Metrics = dict[str, float]
SITES = "sites/"
"""Starts the name of a metric from the sites' own evaluations."""
_TITLE = "Simulated settings"
_BASELINES = {
    "pooled": "'pooled' is one site that has all the data.",
    "local": "'local' is each site training alone, and in the first table their mean.",
}
_MOST_PRINTED_SITES = 12


@dataclass(kw_only=True)
class Run:
    """One setting with one seed."""

    setting: str
    seed: int
    outcome: Literal["finished", "diverged", "failed"] = "finished"
    detail: str = ""
    """Why it did not finish, or which sites it finished without."""
    curve: dict[int, Metrics] = field(default_factory=dict)
    """The metrics of each evaluated model, by its number."""
    results: dict[str, Metrics] = field(default_factory=dict)
    """Those of the "last" model, the "average" and the "refitted" one, if the run has them."""
    sites: dict[str, Metrics] = field(default_factory=dict)
    """Those of the last model at each site, with the site's own evaluation."""
    examples: int = 0
    """The rows on which the sites evaluated the last model."""
    bytes_moved: int = 0
    refit_bytes_moved: int = 0
    notes: list[str] = field(default_factory=list)
    """What a reader of the setting's results should know."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The runs of a simulation. It prints as a table, and a notebook shows the plot too."""

    runs: list[Run]

    def table(self) -> list[dict[str, str]]:
        """A row for each setting and model: the mean and range of the runs that finished."""
        names = dict.fromkeys(n for run in self.runs for m in run.results.values() for n in m)
        rows = []
        for setting, runs in _by_setting(self.runs).items():
            finished = [run for run in runs if run.outcome == "finished"]
            for model in dict.fromkeys(m for run in finished for m in run.results) or [""]:
                results = [run.results[model] for run in finished]
                refits = model == "refitted"
                traffic = [run.bytes_moved + refits * run.refit_bytes_moved for run in finished]
                moved = statistics.fmean(traffic or [0])
                rows.append(
                    {"setting": setting, "model": model}
                    | {_heading(n): _spread([m[n] for m in results if n in m]) for n in names}
                    | {"traffic": byte_size(round(moved)) if moved else "", "runs": _outcomes(runs)}
                )
        return rows

    def by_site(self) -> list[dict[str, str]]:
        """A row for each site and metric, with the last model of each setting in a column.

        The column "local" is what the site gets by training alone.
        """
        settings = _by_setting([run for run in self.runs if run.setting != "pooled"])
        found = [each for runs in settings.values() for run in runs for each in run.sites.items()]
        names = dict.fromkeys(name for _, metrics in found for name in metrics)
        rows = []
        for site, name in product(dict(found), names):
            cells = {
                setting + " (setting)" * (setting in ("site", "metric")): _spread(
                    [run.sites[site][name] for run in runs if name in run.sites.get(site, ())]
                )
                for setting, runs in settings.items()
            }
            if any(cells.values()):
                rows.append({"site": site, "metric": name, **cells})
        return rows

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each metric by round, into a .png, .svg or .pdf file."""
        with charts_saved_to(Path(path), _TITLE) as charts:
            charts += self._charts()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the table and the plot as one .html file."""
        from fedscaffold_service.report.page import comparison_page, page_saved_to

        notes = ["The mean over the seeds, with the range in brackets."]
        notes += [note for name, note in _BASELINES.items() if name in _by_setting(self.runs)]
        notes += [f"{remark}." for remark in self._remarks()]
        lasts = [run.results.get("last", {}) for run in self.runs]
        names = dict.fromkeys(name for last in lasts for name in last)
        seeds = [
            {"setting": run.setting, "seed": str(run.seed), "runs": run.outcome}
            | {_heading(n): number(last[n]) if n in last else "" for n in names}
            for run, last in zip(self.runs, lasts, strict=True)
        ]
        more = {"At each site": self.by_site(), "The last model of each seed": seeds}
        tables = [(heading, *_cells(rows)) for heading, rows in more.items() if rows]
        with page_saved_to(Path(path)) as save:
            save(comparison_page(_TITLE, *_cells(self.table()), self._curves(), notes, tables))

    def __repr__(self) -> str:
        def text(columns: list[str], rows: list[list[str]]) -> str:
            widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in [columns, *rows])
            return "\n".join(lines)

        return "\n".join(["\n\n".join(starmap(text, self._printed())), *self._remarks()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

        def text(columns: list[str], rows: list[list[str]]) -> str:
            lines = [line("th", columns), *(line("td", row) for row in rows)]
            return f"<table>{''.join(f'<tr>{each}</tr>' for each in lines)}</table>"

        picture = picture_of(self._charts(), _TITLE)
        return "".join([*starmap(text, self._printed()), line("p", self._remarks()), picture])

    def _printed(self) -> list[tuple[list[str], list[list[str]]]]:
        """The table, and that by site if it is short and compares with training alone."""
        sites = self.by_site()
        is_short = len({row["site"] for row in sites}) <= _MOST_PRINTED_SITES
        is_shown = sites and "local" in sites[0] and is_short
        return [_cells(self.table()), *([_cells(sites)] if is_shown else [])]

    def _remarks(self) -> list[str]:
        notes = dict.fromkeys(f"{run.setting}: {note}" for run in self.runs for note in run.notes)
        return [*notes, *(f"{r.setting}, seed {r.seed}: {r.detail}" for r in self.runs if r.detail)]

    def _curves(self) -> dict[str, dict[str, dict[int, float]]]:
        """Mean curves, of the runs that finished if any did: one that diverged would dwarf them."""
        finished = [run for run in self.runs if run.outcome == "finished"]
        curves: defaultdict[str, dict[str, dict[int, float]]] = defaultdict(dict)
        for setting, runs in _by_setting(finished or self.runs).items():
            for model, metrics in mean_curve(runs).items():
                for name, value in metrics.items():
                    curves[name].setdefault(setting, {})[model] = value
        return curves

    def _charts(self) -> list[Chart]:
        settings = _by_setting(self.runs)
        return [
            Chart(name, {setting: lines.get(setting, {}) for setting in settings})
            for name, lines in (self._curves() or {"no metric": {}}).items()
        ]


def mean_of_runs(reports: list[Metrics], examples: Sequence[int] = ()) -> Metrics:
    """Each metric's mean. `examples` weigh the sites' own metrics, as they would in one job."""
    terms = defaultdict(list)
    for report, rows in zip_longest(reports, examples):
        for name, value in report.items():
            terms[name].append((rows if rows and name.startswith(SITES) else 1, value))
    return {name: mean_metric(each) for name, each in terms.items()}


def mean_curve(runs: list[Run], examples: Sequence[int] = ()) -> dict[int, Metrics]:
    shared = [model for model in runs[0].curve if all(model in run.curve for run in runs)]
    return {n: mean_of_runs([run.curve[n] for run in runs], examples) for n in shared}


def _by_setting(runs: list[Run]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.setting].append(run)
    return groups


def _cells(table: list[dict[str, str]]) -> tuple[list[str], list[list[str]]]:
    return list(table[0]), [list(row.values()) for row in table]


def _heading(metric: str) -> str:
    return metric + " (metric)" * (metric in ("setting", "model", "traffic", "runs", "seed"))


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    mean = mean_metric((1, value) for value in values)
    return f"{number(mean)} ({number(min(values))} to {number(max(values))})"


def _outcomes(runs: list[Run]) -> str:
    outcomes = [run.outcome for run in runs]
    return ", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes))
