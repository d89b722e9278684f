"""How each site of a job stands, and which ones need attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedscaffold import MemberStatus
from fedscaffold_service.report.charts import COLOURS, Chart, Points, Spans
from fedscaffold_service.report.metrics import (
    Meaning,
    Shortfall,
    importance,
    meaning_of,
    shortfalls,
)
from fedscaffold_service.report.series import Series
from fedscaffold_service.report.timeline import SiteCounts, Timeline

MOST_DRAWN_SITES = 250
_WORRYING_MISSES = 3


@dataclass(frozen=True)
class SiteStanding:
    name: str
    member: MemberStatus | None
    """None for a site that has left."""
    counts: SiteCounts
    results: dict[str, tuple[int, float]]
    """For each evaluation metric, the last round that has it and was not undone, and the value."""
    shortfalls: dict[str, Shortfall]
    drift: float | None
    keeps_missing: bool

    @property
    def flagged(self) -> bool:
        return bool(self.shortfalls) or self.keeps_missing


def meanings_of(timeline: Timeline, metrics: Mapping[str, Series]) -> dict[str, Meaning]:
    """The meaning of each metric, the most important first."""
    keep_best = timeline.status.options.keep_best
    ranked = sorted(metrics, key=lambda metric: importance(metric, keep_best))
    return {metric: meaning_of(metric, keep_best) for metric in ranked}


def standings(timeline: Timeline) -> list[SiteStanding]:
    """Every site's standing: first those that need attention, and the rest by name."""
    members, meanings = timeline.status.members, meanings_of(timeline, timeline.evaluation)
    undone = timeline.undone.rounds
    latest = {metric: timeline.evaluation[metric].latest_of_sites(undone) for metric in meanings}
    # A site's loss also reflects its mix of cases, so it decides only where no score does.
    scored = any(
        latest[metric] and each.kind in ("auc", "score") for metric, each in meanings.items()
    )
    keep_best = timeline.status.options.keep_best
    enrolled = {name for name, member in members.items() if member.state == "enrolled"}
    falling_short = {
        metric: shortfalls(
            meaning,
            {name: value for name, (_, value) in latest[metric].items() if name in enrolled},
        )
        for metric, meaning in meanings.items()
        if meaning.kind != "error" or not scored or keep_best == (metric, "min")
    }
    drifts = timeline.drift.latest_of_sites(undone)
    found = [
        SiteStanding(
            name,
            member := members.get(name),
            timeline.counts.get(name, SiteCounts()),
            {metric: sites[name] for metric, sites in latest.items() if name in sites},
            {metric: sites[name] for metric, sites in falling_short.items() if name in sites},
            drifts[name][1] if name in drifts else None,
            member is not None
            and member.state != "evicted"
            and (member.state == "retired" or member.missed_rounds >= _WORRYING_MISSES),
        )
        for name in {*members, *timeline.counts, *timeline.site_numbers}
    ]
    return sorted(found, key=lambda site: (not site.shortfalls, not site.flagged, site.name))


class SiteCharts:
    """Gives a site the same colour in every chart. In a crowd, only those of note get one."""

    def __init__(
        self, sites: Sequence[SiteStanding], undone: Spans, chosen: str | None = None
    ) -> None:
        self._undone = undone
        if len(sites) <= len(COLOURS):
            self._named, self._unnamed = sorted(site.name for site in sites), []
        else:
            ranked = sorted(sites, key=lambda site: site.name != chosen)[:MOST_DRAWN_SITES]
            notable = [site.name for site in ranked if site.flagged or site.name == chosen]
            self._named = notable[: len(COLOURS)]
            self._unnamed = [site.name for site in ranked[len(self._named) :]]

    def chart(self, title: str, series: Series, note: str = "") -> Chart:
        overall: dict[str, Points] = {str(k): points for k, points in series.overall().items()}
        sites = series.of_sites(self._named) | series.of_sites(self._unnamed)
        named = len(self._named)
        return Chart(title, overall, sites=sites, named_sites=named, note=note, undone=self._undone)
