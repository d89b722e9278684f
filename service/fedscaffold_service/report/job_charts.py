"""A job's charts, for its page and its picture."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedscaffold_service.report import words
from fedscaffold_service.report.amounts import byte_unit
from fedscaffold_service.report.charts import COLOURS, Chart, Points
from fedscaffold_service.report.metrics import Result
from fedscaffold_service.report.series import Series, thinned
from fedscaffold_service.report.sites import SiteStanding
from fedscaffold_service.report.timeline import Timeline

MOST_DRAWN_SITES = 250


def overall_chart(title: str, curves: Mapping[str, tuple[Sequence[Result], int]]) -> Chart:
    """A line for each label's results, given with its job's number of members.

    Results from fewer sites than the rest are another line, so that a departure is no trend.
    """
    lines: dict[str, Points] = {}
    dotted = []
    for label, (results, members) in curves.items():
        most = max((each.sites for each in results), default=0)
        whole = f"{label}, {words.of_sites(most, members)}" if 0 < most < members else label
        lines[whole] = thinned({each.model: each.value for each in results if each.sites == most})
        if fewer := [each for each in results if each.sites < most]:
            low, high = min(each.sites for each in fewer), max(each.sites for each in fewer)
            dotted.append(
                f"{label}, {f'{low:,} to ' * (low < high)}{words.of_sites(high, members)}"
            )
            lines[dotted[-1]] = thinned({each.model: each.value for each in fewer})
    return Chart(title, lines, dotted=dotted)


def series_chart(timeline: Timeline, title: str, kinds: Mapping[str, Series]) -> Chart:
    """The overall lines of each series, whose key starts their labels."""
    curves = {
        f"{kind}{source}": (results, timeline.status.member_count)
        for kind, series in kinds.items()
        for source, results in timeline.results(series, undone=True).items()
    }
    return replace(overall_chart(title, curves), undone=timeline.undone.spans)


class SiteCharts:
    """Gives a site the same colour in every chart. In a crowd, only those of note get one."""

    def __init__(
        self, timeline: Timeline, sites: Sequence[SiteStanding], chosen: str | None = None
    ) -> None:
        self._timeline = timeline
        if len(sites) <= len(COLOURS):
            self._named, self._unnamed = sorted(site.name for site in sites), []
        else:
            ranked = sorted(sites, key=lambda site: site.name != chosen)[:MOST_DRAWN_SITES]
            notable = [site.name for site in ranked if site.concerns or site.name == chosen]
            self._named = notable[: len(COLOURS)]
            self._unnamed = [site.name for site in ranked[len(self._named) :]]

    def chart(self, title: str, series: Series, note: str = "") -> Chart:
        sites = series.of_sites(self._named) | series.of_sites(self._unnamed)
        overall = series_chart(self._timeline, title, {"": series})
        return replace(overall, sites=sites, named_sites=len(self._named), note=note)


def participation_chart(timeline: Timeline) -> Chart:
    rounds = timeline.trained.items()
    lines = {
        "in the job": thinned({n: each.members for n, each in rounds}),
        "took part": thinned({n: each.counted for n, each in rounds}),
    }
    return Chart("Sites in each round", lines, counts=True)


def effort_charts(timeline: Timeline) -> list[Chart]:
    rounds = timeline.trained.items()
    seconds = {n: each.summary.closed_at - each.summary.opened_at for n, each in rounds}
    unit, size = byte_unit(max((each.bytes_moved for _, each in rounds), default=0))
    traffic = {n: each.bytes_moved / size for n, each in rounds}
    return [
        participation_chart(timeline),
        Chart("Time for each round", {"seconds": thinned(seconds)}),
        Chart("Models and updates sent in each round", {f"{unit}, all sites": thinned(traffic)}),
    ]


def calibration_chart(table: NDArray[np.float64], origin: str) -> Chart:
    """From each scored class's groups: their rows, those of the class, and the mean probability."""
    lines: dict[str, Points] = {}
    for index, groups in enumerate(table):
        sums: defaultdict[float, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))
        for group in groups[groups[:, 0] > 0]:  # rounding can give two of them one probability
            sums[float(group[2])] += group[:2]
        label = f"class {index}" if len(table) > 1 else "the model"
        lines[label] = {predicted: cases / rows for predicted, (rows, cases) in sums.items()}
    note = f"The share of cases in groups of rising predicted risk, {origin}."
    lines["perfect calibration"] = {0.0: 0.0, 1.0: 1.0}
    return Chart(
        "Calibration",
        lines,
        note=note,
        dotted=["perfect calibration"],
        across="predicted probability",
    )
