"""Applies a site's policy to all that the site is about to send."""

import logging
from dataclasses import replace
from typing import NoReturn

from fedscaffold._contract.checks import optional_examples
from fedscaffold._contract.policy import Policy
from fedscaffold._contract.records import Evaluation
from fedscaffold._contract.scores import has_small_class
from fedscaffold._contract.sums import checked_sums
from fedscaffold._site.calls import SiteCalls
from fedscaffold._site.update import Update
from fedscaffold.errors import InvalidUpdate, PolicyRefusal

_MIN_ROWS_WITH_CREDENTIALS = 10

_log = logging.getLogger("fedscaffold")


class Outlet:
    """It tells the coordinator which rule applied, in words that hold no count of patients.

    Attributes:
        rows: Of the site's training data, once the site has said.
    """

    def __init__(
        self, calls: SiteCalls, member: str, policy: Policy, min_sum_sites: int, rows: int | None
    ) -> None:
        self._calls, self._member, self._policy = calls, member, policy
        self._min_sum_sites = min_sum_sites
        usual_rows = _MIN_ROWS_WITH_CREDENTIALS if calls.connection.has_credentials else 1
        self._min_rows = policy.min_rows or usual_rows
        self._told: set[str] = set()
        self.rows = rows

    def refuse(self, rule: str, why: str, locally: str = "") -> NoReturn:
        """Stops the site. `why` goes to the coordinator too, and `locally` does not."""
        self._calls.report_refusal(self._member, rule, why, stops=True)
        raise PolicyRefusal(
            f"this site's policy ({rule}) refuses job {self._job!r}: {why}{locally}"
        )

    def check_round(self, least_updates: int) -> None:
        if least_updates < (least := self._policy.min_sites):
            self.refuse("min_sites", f"a round could close with fewer than {least} sites")

    def check_sums(self) -> None:
        if self._min_sum_sites < (least := self._policy.min_sites):
            self.refuse(
                "min_sites", f"min_sum_sites would show a total of fewer than {least} sites"
            )

    def update(self, update: Update) -> Update:
        """The update, less what may not leave."""
        rows = optional_examples(update.examples, 0, InvalidUpdate) or self.rows
        if update.metrics and rows is not None and rows < self._min_rows:
            self._withhold("min_rows", "its training metrics cover too few rows to be sent")
            return replace(update, metrics=None)
        return update

    def evaluation(self, result: Evaluation) -> Evaluation | None:
        """The evaluation, less what may not leave."""
        if (optional_examples(result.examples, 1) or 0) < self._min_rows:
            self._withhold("min_rows", "its evaluations cover too few rows to be sent")
            return None
        if self._min_rows > 1 and has_small_class(checked_sums(result.sums), self._policy.min_cell):
            self._withhold("min_cell", "its own AUC would rank a class of few patients")
            kept = {k: v for k, v in result.metrics.items() if k.rpartition("/")[2] != "auc"}
            result = replace(result, metrics=kept)
        if result.sums and self._min_sum_sites < self._policy.min_sites:
            self._withhold("min_sites", "min_sum_sites is too low for its evaluations' sums")
            return replace(result, sums={})
        return result

    @property
    def _job(self) -> str:
        return self._calls.job.name

    def _withhold(self, rule: str, why: str) -> None:
        if why not in self._told:
            _log.warning("this site's policy (%s) applies in job %r: %s", rule, self._job, why)
            self._calls.report_refusal(self._member, rule, why, stops=False)
            self._told.add(why)
