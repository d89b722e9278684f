"""Means of the sites' metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

from fedscaffold._contract.equations import mean_metric
from fedscaffold_service.rules.records import StoredCoverage, StoredEvaluation

# Sites that each invent their own names must not make a summary too large to send.
_MOST_BYTES, _BYTES_BESIDE_NAME = 512 << 10, 16


@dataclass(frozen=True)
class ModelResults:
    model: int
    sites: list[StoredEvaluation]
    recorded: dict[str, float]
    totals: StoredCoverage | None = None

    def means(self, weighted: bool) -> dict[str, float]:
        """Every metric of the model, with "loss" among them."""
        reports = (
            (site.examples if weighted else None, site.metrics | {"loss": site.loss})
            for site in self.sites
        )
        return mean_metrics(reports) | self._pooled | self.recorded

    def without(self, members: Set[str]) -> "ModelResults":
        """These results without those members', unless nobody else has any. Totals stay whole."""
        return replace(self, sites=[s for s in self.sites if s.member not in members] or self.sites)

    def sites_behind(self, metric: str) -> list[str]:
        """The sites that a metric comes from: none, if the coordinator recorded it."""
        if metric in self.recorded:
            return []
        if self.totals and metric in self._pooled:
            return self.totals.members
        return [site.member for site in self.sites if metric == "loss" or metric in site.metrics]

    def coverage(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        """The sites and the rows behind those of `names` that come from the sites."""
        sites, rows = Counter[str](), Counter[str]()
        for site in self.sites:
            sites.update(given := {*site.metrics, "loss"})
            rows.update(dict.fromkeys(given, site.examples))
        found = {name: (count, rows[name]) for name, count in sites.items()}
        if totals := self.totals:
            found |= dict.fromkeys(totals.metrics, (len(totals.members), totals.examples))
        return {name: found[name] for name in names if name in found and name not in self.recorded}

    @property
    def _pooled(self) -> dict[str, float]:
        return self.totals.metrics if self.totals else {}


def mean_metrics(reports: Iterable[tuple[int | None, Mapping[str, float]]]) -> dict[str, float]:
    """Each metric over the sites that gave it: by examples if all gave those, else uniformly."""
    by_name: defaultdict[str, list[tuple[int | None, float]]] = defaultdict(list)
    for examples, metrics in reports:
        for name, value in metrics.items():
            by_name[name].append((examples, value))
    means, size = {}, 0
    for name in sorted(by_name, key=lambda name: (-len(by_name[name]), name)):
        if (size := size + len(name.encode()) + _BYTES_BESIDE_NAME) > _MOST_BYTES:
            break
        counts = [examples for examples, _ in by_name[name]]
        weighted = None not in counts and any(counts)
        means[name] = mean_metric((n or 0 if weighted else 1, v) for n, v in by_name[name])
    return means
