"""The values that the SDK takes and returns, other than tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from numpy.typing import ArrayLike

from fedscaffold._contract.checks import json_levels, listed, quoted
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.options import JobOptions
from fedscaffold._contract.scores import summarise
from fedscaffold.errors import InvalidRequest

ModelChoice = int | Literal["best", "average"] | None
Outcome = Literal["counted", "late", "failed", "absent", "dropped"]
ReceiptStatus = Literal["accepted", "duplicate", "stale"]
Finding = Literal["empty", "constant", "another scale", "coded otherwise"]
FAILURES = {
    "command": "its program stopped with an error",
    "data": "it cannot read its data",
    "ended": "its program ended before the job did",
    "program": "its policy (programs) has no program for this job",
}
"""All that a site can say of why it has stopped, since its own words might quote a record."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A site's result on its own data."""

    loss: float
    examples: int
    metrics: Mapping[str, float] = field(default_factory=dict)
    sums: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Arrays. The service shows only their totals, so the results that it returns have none."""

    @classmethod
    def from_scores(
        cls,
        labels: ArrayLike,
        scores: ArrayLike,
        *,
        logits: bool = False,
        metrics: Mapping[str, float] | None = None,
    ) -> Self:
        """A classifier's log loss, accuracy and AUC, with the sums that give "pooled_auc".

        Args:
            labels: The number of each row's class, from 0.
            scores: Each row's probability of class 1, or of every class.
            logits: The scores are logits instead, or any others that rise with the probability.
            metrics: More of the site's own.
        """
        examples, own, sums = summarise(labels, scores, logits)
        loss = own.pop("loss")
        return cls(loss=loss, examples=examples, metrics={**own, **(metrics or {})}, sums=sums)


@dataclass(frozen=True, kw_only=True)
class Totals:
    """The sites' sums, added up."""

    sums: Tensors
    members: tuple[str, ...]
    """Those whose sums were added."""
    examples: int
    """Their rows."""


@dataclass(frozen=True, kw_only=True)
class PrivacySpent:
    """All that a site has spent so far."""

    epsilon: float
    delta: float


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The service's answer to an update, an evaluation or sums."""

    status: ReceiptStatus


@dataclass(frozen=True, kw_only=True)
class MemberStatus:
    """One member of a job, as the service sees it now."""

    name: str
    state: Literal["invited", "enrolled", "retired", "evicted"]
    """One that is "invited" was named or given a token, and has not enrolled yet."""
    present: bool
    examples: int | None
    variate_age: int | None
    """Rounds since the one that set its variate; None while it has the initial one."""
    missed_rounds: int
    privacy: PrivacySpent | None
    counted_rounds: int = 0
    last_round: int | None = None
    """The last one that counted it."""
    left: bool = False
    """It is retired by its own choice, and not for missing rounds."""
    needs_own_statistics: bool = False
    """Its last evaluation was much worse with the shared BatchNorm statistics than its own."""
    refusals: tuple[str, ...] = ()
    """What its site's policy has refused, each as "RULE: WHY"."""
    failure: str = ""
    """Why its program has stopped: "command", "data", "ended" or "program"."""
    stopped: bool = False
    """It has a `failure`, or its policy has refused the whole job. Its next process clears both."""
    queued: bool = False
    """Its `site run` is busy with another job."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """The columns that differ from the other sites', and how."""
    evaluates_only: bool = False
    bytes_down: int = field(default=0, compare=False)
    bytes_up: int = field(default=0, compare=False)
    """All the tensors and sums that it has moved in this job, within rounds and outside them."""


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """A job's state, progress, options and members."""

    name: str
    state: Literal["waiting", "running", "evaluating", "finished", "failed"]
    detail: str
    """What the job is waiting for, or why it failed."""
    waiting_for: tuple[str, ...]
    model: int
    """The latest model's number, which is the count of finished rounds."""
    round: int | None
    """The open round, if there is one."""
    attempt: int | None
    enrolled: int
    present: int
    invited: int
    submitted: int
    kept_models: tuple[int, ...]
    best_model: int | None
    created_at: float
    options: JobOptions
    members: dict[str, MemberStatus]
    since: float = 0.0
    """When its state last changed, or a round last opened or ended; 0 if that is not known."""
    activity: str = ""
    """The part of `detail` that says what it is doing."""
    problems: tuple[str, ...] = ()
    """What is wrong with it, or with its result."""
    stalled: bool = False
    """It needs members that are away, or has waited for some far longer than usual."""
    remedy: str = ""
    """How to go on without them."""
    member_count: int = 0
    lost_rounds: int = 0
    """The rounds that the latest model does not descend from, because of rollbacks."""


@dataclass(frozen=True, kw_only=True)
class Participant:
    """One member's part in a round."""

    name: str
    outcome: Outcome = "late"
    reason: str = ""
    examples: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    update_norm: float | None = None
    """‖y − x‖"""
    drift: float | None = None
    """‖c_i − c‖ after the round: how far this member's data pulls away from the rest."""
    bytes_down: int = 0
    bytes_up: int = 0
    seconds: float | None = None
    privacy: PrivacySpent | None = None


@dataclass(frozen=True, kw_only=True)
class RoundSummary:
    """The record of one attempt at a round."""

    number: int
    attempt: int
    discarded: str | None
    """Why this attempt was discarded; None if it closed."""
    opened_at: float
    closed_at: float
    metrics: dict[str, float]
    """The mean of the counted members' training metrics."""
    participants: dict[str, Participant]
    rolled_back_to: int | None = None
    """Set if a rollback used up this round, whose model is then a copy of that one."""
    unavailable: dict[str, str] = field(default_factory=dict)
    """The members that it could not ask: "invited", "absent", "left", "retired" or "evicted"."""
    member_count: int = 0
    """The job's members, with those that sampling passed over."""
    variates_restarted: str = ""
    """Why a masked job's variates all started afresh since the round before, if they did."""

    @property
    def counted(self) -> list[str]:
        return [name for name, part in self.participants.items() if part.outcome == "counted"]

    @property
    def metric_examples(self) -> dict[str, int]:
        """The examples behind each of `metrics`, since not every member need give every one."""
        counted = [self.participants[name] for name in self.counted]
        examples = dict.fromkeys(self.metrics, 0)
        for part in counted:
            for name in part.metrics.keys() & examples.keys():
                examples[name] += part.examples or 0
        return examples

    @property
    def metric_sites(self) -> dict[str, int]:
        """The sites behind each of `metrics`."""
        counted = [self.participants[name].metrics for name in self.counted]
        return {name: sum(name in metrics for metrics in counted) for name in self.metrics}

    @property
    def bytes_down(self) -> int:
        return sum(part.bytes_down for part in self.participants.values())

    @property
    def bytes_up(self) -> int:
        return sum(part.bytes_up for part in self.participants.values())


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation:
    """The mean of the sites' results for one model, "pooled_auc", and the recorded metrics."""

    model: int
    loss: float | None
    metrics: dict[str, float]
    members: dict[str, Evaluation]
    metric_examples: dict[str, int] = field(default_factory=dict)
    """The rows behind the loss and each metric that came from the sites, which may differ."""
    metric_sites: dict[str, int] = field(default_factory=dict)
    """The sites behind each of those."""

    @property
    def examples(self) -> int:
        return sum(result.examples for result in self.members.values())


@dataclass(frozen=True, kw_only=True)
class SiteIdentity:
    """A site as the whole service knows it."""

    name: str
    revoked: bool
    issued_at: float
    """When its latest token was made."""
    jobs: tuple[str, ...]
    """Those that admit it."""


@dataclass(frozen=True)
class JobInstance:
    """An id that tells a job from others of its name. The protocol carries it as one string."""

    original: str
    """A restored job shares this with the job that was saved, so a site keeps its local state."""
    restoration: str = ""

    @classmethod
    def parse(cls, text: str) -> "JobInstance":
        original, _, restoration = text.partition(".")
        return cls(original, restoration)

    def __str__(self) -> str:
        return f"{self.original}.{self.restoration}" if self.restoration else self.original


def check_findings(findings: object, config: object) -> None:
    """Refuses any word that is not the job's own or a `Finding`, since it might quote a record."""
    if not isinstance(findings, Mapping):
        raise InvalidRequest(f"findings must map columns to findings, not be {quoted(findings)}")
    known = {str(v) for level in json_levels(config) for v in level if isinstance(v, str | int)}
    for column, kind in findings.items():
        if kind not in (kinds := get_args(Finding)):
            raise InvalidRequest(f"a finding is one of {listed(kinds)}, not {quoted(kind)}")
        if column not in known:
            raise InvalidRequest(f"the job's config names no column {quoted(column)}")
