"""Applies a site's policy to all that the site is about to send."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from fedscaffold._contract.checks import optional_examples
from fedscaffold._contract.records import Evaluation, PrivacySpent
from fedscaffold._contract.scores import has_small_class
from fedscaffold._contract.sums import checked_sums
from fedscaffold._site.budget_rule import BudgetRule, BudgetTerms, why_withheld
from fedscaffold._site.calls import SiteCalls
from fedscaffold._site.policy import Policy
from fedscaffold._site.update import Update
from fedscaffold.errors import InvalidUpdate, PolicyRefusal

_MIN_ROWS_WITH_CREDENTIALS = 10

_log = logging.getLogger("fedscaffold")


class Outlet:
    """The gate that all of a site's updates, evaluations and sums pass.

    It tells the coordinator which rule applied, in words that hold no count of patients.

    Attributes:
        rows: Of the site's training data, once the site has said.
    """

    def __init__(
        self,
        calls: SiteCalls,
        member: str,
        policy: Policy,
        min_sum_sites: int,
        rows: int | None,
        spent: PrivacySpent | None,
    ) -> None:
        self._calls, self._member, self._policy = calls, member, policy
        self._min_sum_sites = min_sum_sites
        usual_rows = _MIN_ROWS_WITH_CREDENTIALS if calls.connection.has_credentials else 1
        self._min_rows = policy.min_rows or usual_rows
        self._told: set[str] = set()
        self._deferred: tuple[Evaluation, int, bool] | None = None
        self.budget = BudgetRule(calls.connection.address, self._job, member, spent)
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

    def begin_block(self, terms: BudgetTerms | None) -> None:
        if objection := self.budget.objection_to(terms):
            self.refuse("budget", *objection)
        self.budget.note_block(terms)
        self.send_deferred()

    def check_sums(self) -> None:
        if not self.budget.allows("sums"):
            self.refuse(
                "budget", why_withheld("sums"), "; make the Budget first, in the site's own thread"
            )
        if self._min_sum_sites < (least := self._policy.min_sites):
            self.refuse(
                "min_sites", f"a total could cover fewer than {least} sites; raise min_sum_sites"
            )

    def update(self, update: Update) -> Update:
        """The update, less what may not leave."""
        if update.privacy is None and (objection := self.budget.objection_to(None)):
            self.refuse("budget", *objection)
        self.budget.note_update()
        self.send_deferred()
        if self.budget.has_trained_privately and isinstance(update.privacy, PrivacySpent):
            if math.isfinite(update.privacy.epsilon):
                self.budget.spent = update.privacy
            elif self.budget.spent is None:  # a trial without noise has no epsilon to show
                update = replace(update, privacy=None)
            else:
                self.refuse("budget", "its epsilon would not cover a round without noise")
        if update.metrics and not self._budget_allows("metrics"):
            return replace(update, metrics=None)
        rows = optional_examples(update.examples, 0, InvalidUpdate) or self.rows
        if update.metrics and (rows or 1) < self._min_rows:
            why = "cover too few rows" if rows else "need `examples`, the number of its rows,"
            self.withhold("min_rows", f"its training metrics {why} to be sent")
            return replace(update, metrics=None)
        return update

    def send_evaluation(
        self, result: Evaluation, model: int, average: bool, *, can_wait: bool
    ) -> None:
        """Sends it, or with `can_wait` may defer it until the round shows if there is a Budget."""
        self._deferred = result, model, average
        if not (can_wait and self.budget.is_in_doubt()):
            self.send_deferred()

    def send_deferred(self) -> None:
        if self._deferred is None:
            return
        (result, model, average), self._deferred = self._deferred, None
        if (allowed := self._evaluation(result)) is None:
            return
        receipt = self._calls.submit_evaluation(self._member, model, allowed, average=average)
        if receipt.status == "stale":
            _log.warning(
                "job %r had finished, so its results leave out this site's: %s", self._job, result
            )

    def send_findings(self, findings: Mapping[str, str], summary_json: str) -> None:
        if self.rows is not None and self.rows < self._min_rows:
            self.withhold("min_rows", "its columns cover too few rows to be described")
        elif self._budget_allows("metrics"):
            self._calls.report_columns(self._member, findings, summary_json)

    def drop_deferred(self) -> None:
        self._deferred = None

    def _evaluation(self, result: Evaluation) -> Evaluation | None:
        """The evaluation, less what may not leave."""
        if not self._budget_allows("evaluations"):
            return None
        if (optional_examples(result.examples, 1) or 0) < self._min_rows:
            self.withhold("min_rows", "its evaluations cover too few rows to be sent")
            return None
        if self._min_rows > 1 and has_small_class(checked_sums(result.sums), self._policy.min_cell):
            self.withhold("min_cell", "its own AUC would rank a class of few patients")
            kept = {k: v for k, v in result.metrics.items() if k.rpartition("/")[2] != "auc"}
            result = replace(result, metrics=kept)
        if result.sums and self._min_sum_sites < self._policy.min_sites:
            self.withhold("min_sites", "min_sum_sites is too low for its evaluations' sums")
            return replace(result, sums={})
        if result.sums and not self._budget_allows("sums"):
            return replace(result, sums={})
        return result

    @property
    def _job(self) -> str:
        return self._calls.job.name

    def _budget_allows(self, kind: str) -> bool:
        if not (is_allowed := self.budget.allows(kind)):
            self.withhold("budget", why_withheld(kind))
        return is_allowed

    def withhold(self, rule: str, why: str) -> None:
        if why not in self._told:
            _log.warning("this site's policy (%s) applies in job %r: %s", rule, self._job, why)
            self._calls.report_refusal(self._member, rule, why, stops=False)
            self._told.add(why)
