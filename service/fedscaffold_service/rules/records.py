"""What the store keeps of a job. Each record is stored as JSON, so its fields are a format:
a new one needs a default, and any other change needs a migration.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from fedscaffold._contract.records import Participant, PrivacySpent

Blob = str
"""The key of a blob."""
ROUND = "round"
"""The name of the masked sum of the open round's updates."""

Phase = Literal["waiting", "running", "evaluating", "finished", "failed"]
Standing = Literal["invited", "enrolled", "retired", "evicted"]


class Record(Struct, frozen=True, omit_defaults=True):
    blob_fields: ClassVar[tuple[str, ...]] = ()
    """Those that hold a blob, a record that may hold some, or a dict of either."""

    @property
    def blobs(self) -> list[Blob]:
        """A blob lives as long as a record names it."""
        found: list[Blob] = []
        for name in self.blob_fields:
            if not (value := getattr(self, name)):
                continue
            if isinstance(value, Blob):
                found.append(value)
            else:
                for each in value.values() if isinstance(value, dict) else [value]:
                    found += each.blobs if isinstance(each, Record) else [each]
        return found

    def with_blobs(self, new_keys: Mapping[Blob, Blob]) -> Self:
        def renamed(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: renamed(each) for name, each in value.items()}
            return value.with_blobs(new_keys) if isinstance(value, Record) else new_keys.get(value)

        return replace(self, **{name: renamed(getattr(self, name)) for name in self.blob_fields})


class StoredOffer(Record, frozen=True):
    """A member's part in a masked sum."""

    key: bytes
    """Its exchange key."""
    statement: bytes
    signature: bytes
    process: str
    """The only one that can mask for it."""
    shapes: dict[str, tuple[int, ...]] = {}
    examples: int = 0
    """These two are for sums, and not for an update."""
    unchanged: dict[int, str] = {}
    """An update's unchanged tensors, by their places among the uploaded ones."""
    words: Blob | None = None
    check: bytes = b""
    """Set once its upload for the present roster is on disk."""
    seed: bytes = b""

    blob_fields = ("words",)


class StoredRoster(Record, frozen=True):
    """The members of a masked sum that has fallen due."""

    number: int
    keys: dict[str, bytes]
    """Their offers', in the order of their names."""
    weights: dict[str, int]
    since: float
    """When its present step began."""
    step: Literal["upload", "reveal", "add"] = "upload"
    restarts_variates: str = ""
    """Why the variates must start afresh after this sum, if they must."""


class StoredSums(Record, frozen=True):
    """The arrays that the job's `sums` option names: one member's, or their totals."""

    values: Blob | None
    examples: int
    offer: StoredOffer | None = None

    blob_fields = ("values", "offer")

    @property
    def is_given(self) -> bool:
        """False for a member's offer that was given up, and that its site is making again."""
        return bool(self.values or self.offer)


class Member(Record, frozen=True):
    name: str
    standing: Standing
    """One that is "invited" was named or given a token, and has never enrolled."""
    enrollment: int = field(default=0, name="enrolment")
    examples: int | None = None
    present: bool = False
    seen_at: float = 0.0
    missed_rounds: int = 0
    variate: Blob | None = None
    """None while it has the job's initial variate."""
    variate_magnitude: float = 0.0
    variate_digest: bytes = b""
    """Of `variate`, in a job with `download_compression`."""
    variate_round: int | None = None
    privacy: PrivacySpent | None = None
    final_evaluation: tuple[int, Literal["begun", "settled"]] | None = None
    token_hash: str | None = None
    sums: StoredSums | None = None
    """Kept only until the totals are fixed."""
    in_totals: bool = False
    rows_digest: str = ""
    """What it called the rows in its sums."""
    declines_evaluation: bool = False
    """What it said when it last asked for work."""
    trains_unscored: bool = False
    """Whether it declined when it was last given a round."""
    counted_in: tuple[int, ...] = ()
    """The last two rounds that counted it, in a job with a `tolerance`."""
    identity: str | None = None
    """The `id` of the `Identity` that the job admits under this name."""
    ended_identity_hash: str | None = None
    """That identity's `ended_hash`, which stops calls that were admitted before it ended."""
    process: str = ""
    """The last one that enrolled under this name and identified itself."""
    displaced_process: str = ""
    """The one before it, whose repeated enrollment must not win the name back."""
    counted_rounds: int = 0
    """How many of the job's `closed_rounds` counted it."""
    last_round: int | None = None
    left: bool = False
    departed_at: int = 0
    """The job's latest model when it was retired or evicted."""
    needs_own_statistics: bool = False
    min_sites: int = 1
    """As its site's policy has it."""
    refusals: tuple[str, ...] = ()
    """What the policy of its present process has refused."""
    failure: str = ""
    stopped: bool = False
    queued: bool = False
    findings: dict[str, str] = {}
    summary: str = ""
    evaluates_only: bool = False
    bytes_down: int = 0
    bytes_up: int = 0
    variate_key: bytes = b""
    """In a masked job, what its site files its variate under. Empty for the initial one."""
    evaluation_offers: dict[str, StoredOffer] = {}
    """By the names of their sums."""

    blob_fields = ("variate", "sums", "evaluation_offers")

    @property
    def has_variate(self) -> bool:
        """Whether it has one of its own, here or at its site."""
        return bool(self.variate or self.variate_key)


class Identity(Record, frozen=True):
    """A site as the whole service knows it."""

    name: str
    id: str
    """It outlasts tokens, and tells the site from another service's site of the same name."""
    issued_at: float
    token_hash: str | None
    """None once it is revoked."""
    ended_hash: str | None = None
    """Of the token that was last revoked or replaced."""


class StoredUpdate(Record, frozen=True):
    """The tensors of an update that has been checked."""

    norm: float
    bytes_up: int
    variate: Blob | None = None
    variate_magnitude: float = 0.0
    variate_digest: bytes = b""
    weights: Blob | None = None
    holds_steps: bool = False
    """Whether `weights` has y − x for trainable tensors, rather than y."""
    left_out: bytes = b""
    """1 for each block that `weights` lacks, because `lr_sums` and the variates give it."""
    lr_sums: tuple[float, ...] = ()
    took_no_step: bool = False
    offer: StoredOffer | None = None
    variate_key: bytes = b""
    drift: float | None = None
    """These three are for a masked update."""

    blob_fields = ("variate", "weights", "offer")


class Seat(Record, frozen=True):
    """A member's place in the open round."""

    participant: Participant
    """What the history will show of it, which adds the outcome, the seconds and the drift."""
    enrollment: int = field(name="enrolment")
    status: Literal["pending", "submitted", "failed", "absent", "dropped"]
    seated_at: float = field(name="invited_at")
    timed_from: float
    answered_at: float | None = None
    failures: int = 0
    last_failure: str = ""
    refusal: str = ""
    """Why the service last refused its update."""
    update: StoredUpdate | None = None

    blob_fields = ("update",)


class ServerVariate(Record, frozen=True):
    """c = (`variate_sum` + `initial_weight` · `initial`) / `weight`. A missing blob is zero."""

    variate_sum: Blob | None = field(name="total")
    initial: Blob | None
    initial_weight: int
    weight: int

    blob_fields = ("variate_sum", "initial")


class OpenRound(Record, frozen=True):
    number: int
    attempt: int
    opened_at: float
    timed_from: float
    config_json: str
    server_learning_rate: float
    variate: ServerVariate
    last_rank: int | None = None
    """The rank at which sampling stopped. None if it took every present member."""
    sealed: bool = False
    """It takes no more updates, and its reduction is due."""
    min_sites: int = 1
    """The largest of those of the members that have submitted."""

    blob_fields = ("variate",)


class StoredStep(Record, frozen=True):
    """What turns the model before into this one, in int8."""

    values: Blob
    before: bytes
    after: bytes
    """The digests of the two models' trainable tensors."""

    blob_fields = ("values",)


class KeptModel(Record, frozen=True):
    number: int
    weights: Blob | None
    step: StoredStep | None = None
    lost_rounds: int = 0
    """Of those up to it, the rounds that it does not descend from, because of rollbacks."""

    blob_fields = ("weights", "step")


class Growth(Record, frozen=True):
    """How the norm of a round's largest update has grown beyond its usual size."""

    usual: float
    sound: int
    """The last model that came from updates of about that size."""
    peak: float = 0.0
    peak_at: int = 0
    rises: int = 0
    """The rounds since `sound` that set a new peak."""


class Movement(Record, frozen=True):
    """How far round `number` moved the model, in a job with a `tolerance`."""

    number: int
    largest_change: float
    still_since: int
    """The first of the rounds, up to this one, that all stayed within the tolerance."""
    has_stopped: bool = False


class JobRecord(Record, frozen=True):
    name: str
    instance: str
    request_id: str
    created_at: float
    options: dict[str, Any]
    """By name. One that is missing has its default, and `config` is handed on unread."""
    config_json: str
    frozen: Blob | None
    initial_variates: Blob | None
    phase: Phase = "waiting"
    failure: str = ""
    model: int = 0
    warmed: bool = False
    round: OpenRound | None = None
    sequence: int = 0
    """The attempts in the history."""
    attempts: int = 0
    """Those of them at the round that is open or next."""
    failed_attempts: int = 0
    retry_at: float = 0.0
    evaluated_at: float = 0.0
    variate_sum: Blob | None = field(default=None, name="variate_total")
    """Σ weight_i · c_i in float64, over the members that have a variate of their own."""
    variate_sum_is_stale: bool = field(default=False, name="total_is_stale")
    variate_peak: float = 0.0
    stepless: tuple[str, ...] = ()
    """The members whose update in the last closed round came from no step."""
    arrays: dict[str, Blob] = {}
    """What the algorithm keeps, by name."""
    undone: tuple[tuple[int, int], ...] = ()
    """The first and the last model that each rollback undid, while any of them is kept."""
    answered: dict[str, tuple[int, ...]] = {}
    """By their ids, the latest requests that must not be repeated, and their answers."""
    totals: StoredSums | None = None
    has_evaluation_sums: bool = False
    evaluated_model: int | None = None
    """The last model whose final evaluation has run its course."""
    movement: Movement | None = None
    growth: Growth | None = None
    closed_rounds: int = 0
    """Those that updates made a model in, which leaves out a warm start and rollbacks."""
    since: float = 0.0
    """When its phase last changed, or a round last opened or ended."""
    round_seconds: float = 0.0
    """How long the last closed round took."""
    rosters: dict[str, StoredRoster] = {}
    """By the names of their sums."""
    last_roster: int = 0
    summed_members: tuple[str, ...] = ()
    """Once sites have revealed their sums at enrollment, the totals can only be of these."""
    variates_restarted: str = ""
    """Why, until the history has it."""

    blob_fields = ("frozen", "initial_variates", "variate_sum", "arrays", "round", "totals")


class StoredRoundSummary(Record, frozen=True):
    """An entry in the history."""

    sequence: int
    number: int
    attempt: int
    opened_at: float
    closed_at: float
    discarded: str | None
    metrics: dict[str, float]
    participants: list[Participant]
    rolled_back_to: int | None = None
    variates_restarted: str = ""
    enrollments: dict[str, int] = {}
    """That of each participant whose ticket was not from its first."""
    unavailable: dict[str, str] = {}
    member_count: int = 0


class StoredCoverage(Record, frozen=True):
    """Whose rows the sums of an evaluation are over: one member's, or those of a total."""

    members: list[str]
    examples: int
    shapes: dict[str, tuple[int, ...]]
    """Empty for a total that is not shown."""
    metrics: dict[str, float] = {}
    """What follows from a total."""
    would_reveal: list[str] = []
    """The few members by which it differs from an earlier total, if that is why it is not shown."""
