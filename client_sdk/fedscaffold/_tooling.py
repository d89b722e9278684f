"""What the service's own clients use of the SDK, beyond its public names."""

from fedscaffold._coordinator.coordinator import connection_of, max_model_bytes
from fedscaffold._coordinator.job import manifest_of, reference_of, round_variate_of
from fedscaffold._coordinator.paging import (
    Entry,
    evaluated_models,
    evaluations_from,
    history_after,
    statuses_of,
)
from fedscaffold._site.aggregation.masked.folder import signing_key
from fedscaffold._site.assignment import Assignment, assignment_of
from fedscaffold._site.budget_rule import BudgetRule, BudgetTerms, why_withheld
from fedscaffold._site.calls import SiteCalls
from fedscaffold._site.folders import site_folder
from fedscaffold._site.update import Update, check_needs_no_correction, checked_untrained
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.diagnosis import diagnose

__all__ = [
    "Assignment",
    "BudgetRule",
    "BudgetTerms",
    "Connection",
    "Entry",
    "SiteCalls",
    "Update",
    "assignment_of",
    "check_needs_no_correction",
    "checked_untrained",
    "connection_of",
    "diagnose",
    "evaluated_models",
    "evaluations_from",
    "history_after",
    "manifest_of",
    "max_model_bytes",
    "reference_of",
    "round_variate_of",
    "signing_key",
    "site_folder",
    "statuses_of",
    "why_withheld",
]
