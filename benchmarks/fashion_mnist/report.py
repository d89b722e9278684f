"""Turns the results file into a table and a plot."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from settings import SPLITS

from fedscaffold_service.report.charts import Chart, charts_saved_to

_MODELS = ("last", "average", "refitted")
_PLOTTED = {
    "recipe/head": "the recipe",
    "recipe/fedavg": "the recipe, no variates",
    "plain/head": "no option",
    "plain/fedavg": "plain FedAvg",
}


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def table(rows: list[dict]) -> str:
    """Accuracy in percent, as the mean and the range of the seeds that finished."""
    lines = [f"| run | seeds | {' | '.join(_MODELS)} |", "|---" * (2 + len(_MODELS)) + "|"]
    for name, runs in sorted(_by_name(rows).items()):
        cells = [
            name,
            ", ".join(
                f"{row['run']['seed']}{'' if row['results'] else ' (diverged)'}" for row in runs
            ),
        ]
        for model in _MODELS:
            found = [100 * row["results"][model] for row in runs if model in row["results"]]
            cells.append(
                f"{fmean(found):.1f} ({min(found):.1f} to {max(found):.1f})" if found else ""
            )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows: list[dict], path: Path) -> None:
    runs = _by_name(rows)

    def curve(name: str) -> dict[int, float]:
        curves = [row["curve"] for row in runs[name]]
        shared = min(curves, key=len, default=())
        return {int(number): 100 * fmean(each[number] for each in curves) for number in shared}

    with charts_saved_to(path, "LeNet's test accuracy in percent, before refitting") as charts:
        for split in SPLITS:
            lines = {label: curve(f"{split}/{name}") for name, label in _PLOTTED.items()}
            charts.append(Chart(split, lines | {"pooled data": curve("none/plain/pooled")}))


def _by_name(rows: list[dict]) -> defaultdict[str, list[dict]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["run"]["name"]].append(row)
    return groups
