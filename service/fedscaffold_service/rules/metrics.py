"""Means of the sites' metrics."""

from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from itertools import accumulate

from fedscaffold._contract import equations
from fedscaffold._contract.records import Evaluation
from fedscaffold_service.rules.records import StoredCoverage

# Sites that each invent their own names must not make a summary too large to send.
_MOST_BYTES, _BYTES_BESIDE_NAME = 512 << 10, 16


@dataclass(frozen=True)
class ModelResults:
    model: int
    sites: dict[str, Evaluation]
    recorded: dict[str, float]
    totals: StoredCoverage | None = None

    def means(self, weighted: bool) -> dict[str, float]:
        """Every metric of the model, with "loss" among them."""
        reports = (
            (site.examples if weighted else None, {**site.metrics, "loss": site.loss})
            for site in self.sites.values()
        )
        return means_that_fit(reports) | self._pooled | self.recorded

    def without(self, members: Set[str]) -> "ModelResults":
        """These results without those members', unless nobody else has any. Totals stay whole."""
        others = {name: site for name, site in self.sites.items() if name not in members}
        return replace(self, sites=others or self.sites)

    def sites_behind(self, metric: str) -> list[str]:
        """The sites that a metric comes from: none, if the coordinator recorded it."""
        if metric in self.recorded:
            return []
        if self.totals and metric in self._pooled:
            return self.totals.members
        return [
            name for name, site in self.sites.items() if metric == "loss" or metric in site.metrics
        ]

    def coverage(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        """The sites and the rows behind those of `names` that come from the sites."""
        sites, rows = Counter[str](), Counter[str]()
        for site in self.sites.values():
            sites.update(given := {*site.metrics, "loss"})
            rows.update(dict.fromkeys(given, site.examples))
        found = {name: (count, rows[name]) for name, count in sites.items()}
        if totals := self.totals:
            found |= dict.fromkeys(totals.metrics, (len(totals.members), totals.examples))
        return {name: found[name] for name in names if name in found and name not in self.recorded}

    @property
    def _pooled(self) -> dict[str, float]:
        return self.totals.metrics if self.totals else {}


def means_that_fit(reports: Iterable[tuple[int | None, Mapping[str, float]]]) -> dict[str, float]:
    """The means of as many of the commonest metrics as a message has room for."""
    means = equations.mean_metrics(reports)
    sizes = accumulate(len(name.encode()) + _BYTES_BESIDE_NAME for name in means)
    return {name: means[name] for name, n in zip(means, sizes, strict=True) if n <= _MOST_BYTES}
