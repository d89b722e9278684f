"""Turns the results file into a table and a plot."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_COLOURS = {"scaffold": "#0072b2", "fedavg": "#d55e00", "pooled": "#555555", "textbook": "#cc79a7"}
_LABELS = {
    "scaffold": "SCAFFOLD",
    "fedavg": "FedAvg",
    "pooled": "pooled",
    "textbook": "variate from (x − y) / lr_sum",
}


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def table(rows: list[dict]) -> str:
    lines = ["| run | rounds | test accuracy, mean | each seed |", "|---|---|---|---|"]
    for seeds in _by_setting(rows):
        run = seeds[0]["run"]
        name = " ".join(filter(None, map(run.get, ("split", "method", "variant", "compression"))))
        final = [100 * list(row["accuracy"].values())[-1] for row in seeds]
        each = ", ".join(
            f"{value:.1f}{' (diverged)' if 'diverged' in row else ''}"
            for value, row in zip(final, seeds, strict=True)
        )
        lines.append(f"| {name} | {run['rounds']} | {np.mean(final):.1f} | {each} |")
    return "\n".join(lines)


def plot(rows: list[dict], path: Path) -> None:
    """One panel for each split and variant, with a line for each seed."""
    rows = [row for row in rows if not row["run"]["compression"]]
    pooled = [row for row in rows if row["run"]["method"] == "pooled"]
    panels = defaultdict(list)
    for row in rows:
        panels[row["run"]["variant"], row["run"]["split"]].append(row)
    columns = min(len(panels), 3)
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(3.6 * columns, 2.8 * lines + 0.4), layout="constrained")
    handles = {}
    for index, ((variant, split), runs) in enumerate(sorted(panels.items()), 1):
        axes = figure.add_subplot(lines, columns, index)
        for row in runs + (pooled if not variant and split != "iid" else []):
            method = row["run"]["method"]
            rounds, accuracy = zip(*row["accuracy"].items(), strict=True)
            x, y = list(map(int, rounds)), [100 * value for value in accuracy]
            (handles[method],) = axes.plot(x, y, color=_COLOURS[method], linewidth=1.2)
            if "diverged" in row:
                axes.plot(x[-1], y[-1], "x", color=_COLOURS[method])
        axes.set(title=", ".join(filter(None, (split, variant))), ylim=(0, 100), xlim=(0, None))
        axes.set(xlabel="round", ylabel="test accuracy, %")
        axes.grid(alpha=0.3)
    labels = [_LABELS[method] for method in handles]
    figure.legend(handles.values(), labels, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def _by_setting(rows: list[dict]) -> list[list[dict]]:
    groups = defaultdict(list)
    for row in rows:
        groups[json.dumps(row["run"] | {"seed": None})].append(row)
    return [groups[key] for key in sorted(groups)]
