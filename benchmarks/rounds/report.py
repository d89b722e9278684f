"""The results as a Markdown table and a plot."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.rounds.comparisons import COMPARISONS
from benchmarks.rounds.plan import GROUPS

Results = dict[str, list[dict[str, Any]]]
"""Under each group's title, its runs: a label, and the fields of a `Measurement`."""

_PLOTTED = [
    ("8 sites, 11.7 million parameters", "round_seconds", 1, "seconds a round"),
    ("8 sites, 11.7 million parameters", "peak_bytes", 2**20, "the server's peak memory, MiB"),
    ("8 sites, 11.7 million parameters", "server_cpu_seconds", 1, "the server's CPU seconds"),
    ("8 sites, 11.7 million parameters", "bytes_up", 1e6, "a site's upload, MB"),
    (GROUPS["link"][0], "round_seconds", 1, "seconds a round"),
    ("Light sites, 11.7 million parameters", "peak_bytes", 2**20, "the server's peak memory, MiB"),
]


def table(results: Results) -> Iterator[str]:
    yield "| run | round, s | range, s | CPU, s | peak, MiB | down, MB | up, MB | site, MiB |"
    yield "|---" + 7 * "|--:" + "|"
    for title, runs in results.items():
        yield f"| **{title}** |" + 7 * " |"
        for run in runs:
            site = run["site_growth_bytes"]
            yield (
                f"| {run['label']} | {run['round_seconds']:.3g} "
                f"| {run['fastest_seconds']:.3g} to {run['slowest_seconds']:.3g} "
                f"| {run['server_cpu_seconds']:.3g} | {run['peak_bytes'] >> 20} "
                f"| {run['bytes_down'] / 1e6:.3g} | {run['bytes_up'] / 1e6:.3g} "
                f"| {'' if site is None else site >> 20} |"
            )


def comparisons(results: Results) -> Iterator[str]:
    """Those whose runs are among the results."""
    runs = {(title, run["label"]): run for title, group in results.items() for run in group}
    yield "| work | measured |"
    yield "|---|---|"
    for each in COMPARISONS:
        found = [runs.get((GROUPS[each.group][0], label)) for label in each.labels]
        if all(found):
            yield f"| {each.work} | {each.measured(*found)} |"


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    for axes, (title, field, unit, label) in zip(figure.subplots(3, 2).flat, _PLOTTED, strict=True):
        runs = results.get(title, [])
        is_peer = [run["label"].startswith(("bare", "Flower", "FL4Health")) for run in runs]
        bars = axes.barh(
            [run["label"] for run in runs],
            [run[field] / unit for run in runs],
            color=["0.65" if peer else "C0" for peer in is_peer],
        )
        axes.bar_label(bars, fmt="{:.3g}" if unit == 1 else "{:.0f}", padding=3)
        axes.set(title=title, xlabel=label)
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
