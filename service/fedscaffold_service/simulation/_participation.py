"""Which sites a job finished without, since its results would not show that."""

from collections.abc import Iterable

from fedscaffold import RoundSummary
from fedscaffold._contract.checks import listed
from fedscaffold_service.simulation._service import DROPPED


class Participation:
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
        """Once the job has finished and its sites have left."""
        sites: dict[str, list[str]] = {}
        for site in self._sites:
            if site not in self._counted_in:
                sites.setdefault(f"had no update counted in the {job}", []).append(site)
            elif max(self._counted_in[site], self._left_after[site]) < self.latest_round:
                sites.setdefault(f"left the {job} early", []).append(site)
            elif site in self._failed:
                sites.setdefault(f"failed rounds of the {job}", []).append(site)
        return [f"{listed(names)} {what}" for what, names in sites.items()]
