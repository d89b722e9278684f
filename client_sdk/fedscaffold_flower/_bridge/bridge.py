"""A manual job, driven by Flower's rounds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

from fedscaffold import TLS, Coordinator, Evaluation, Job
from fedscaffold._contract import equations
from fedscaffold._contract.checks import (
    MAX_EXAMPLES,
    checked_name,
    printable,
    quoted,
    real_number,
    whole_number,
)
from fedscaffold._contract.credentials import Token
from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.options import JobOptions, with_options
from fedscaffold._tooling import (
    SiteCalls,
    connection_of,
    manifest_of,
    reference_of,
    round_variate_of,
)
from fedscaffold.errors import (
    InvalidOption,
    InvalidRequest,
    MemberEvicted,
    MemberNotFound,
    WrongState,
)
from fedscaffold_flower._bridge import log
from fedscaffold_flower._bridge.embedded import EmbeddedCoordinator, StateDir
from fedscaffold_flower._bridge.roster import Roster
from fedscaffold_flower._bridge.round import CLIENT_ERRORS, BridgedRound, send_within_limits
from fedscaffold_flower._messages.contents import (
    COUNTED_ROUNDS,
    DELTA,
    EPSILON,
    JOB,
    LAYOUT,
    MEMBER,
    ROUND,
    finite_numbers,
)
from fedscaffold_flower._messages.layout import MessageLayout

Weighting = Literal["uniform", "examples"]

# A client's examples come with its first result, and the job's "examples" needs them sooner.
_JOB_WEIGHTING = {"uniform": "uniform", "examples": "auto"}
_ALGORITHM_OPTIONS = (
    *("corrected", "averaging", "download_compression", "server_momentum"),
    *("server_optimizer", "server_beta1", "server_beta2", "server_tau"),
)


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """A strategy's arguments that say where its job is, and how to create it."""

    name: str
    address: str | None
    state_dir: StateDir | None
    token: Token | None = field(repr=False)
    tls: TLS | bool | None
    weighting: Weighting
    warm_start: bool
    retire_after_rounds: int
    ask_names: bool
    options: Mapping[str, Any]
    """From `algorithm_options`."""

    def __post_init__(self) -> None:
        checked_name(self.name, "job")
        whole_number(self.retire_after_rounds, "retire_after_rounds", 1, refusal=InvalidOption)
        if self.weighting not in tuple(_JOB_WEIGHTING):
            raise InvalidOption(
                f"weighting must be 'uniform' or 'examples', not {quoted(self.weighting)}"
            )
        if self.address is not None and self.state_dir is not None:
            raise InvalidOption("state_dir is for the embedded service; leave it or address out")
        if self.address is None and (self.token or self.tls):
            raise InvalidOption("token and tls are for a remote service; pass its address too")


def algorithm_options(given: Mapping[str, Any], learning_rate: float) -> dict[str, Any]:
    """Checks the job options that a strategy passes on, and adds the defaults of the others."""
    if "secure_aggregation" in given:
        raise InvalidOption(
            "a Flower strategy cannot offer secure_aggregation, since Flower's server reads each "
            "client's result; have the sites use fedscaffold.Client"
        )
    if unknown := [name for name in given if name not in _ALGORITHM_OPTIONS]:
        raise TypeError(f"Scaffold got an unexpected keyword argument {quoted(unknown[0])}")
    if given.get("server_optimizer") in ("adam", "yogi") and learning_rate == 1:
        raise InvalidOption(
            f"server_optimizer={given['server_optimizer']!r} needs a learning_rate, such as 0.01: "
            "each weight moves by about that much in a round, so 1 would wreck the model"
        )
    options = with_options(JobOptions(), {**given, "server_learning_rate": learning_rate})
    return {name: getattr(options, name) for name in (*_ALGORITHM_OPTIONS, "server_learning_rate")}


def checked_fraction(value: Any, name: str) -> float:
    if not 0 <= (fraction := real_number(value, name, InvalidOption)) <= 1:
        raise InvalidOption(f"{name} must be from 0 to 1, not {quoted(value)}")
    return fraction


class Bridge:
    """A strategy's job, created or resumed by name. Raises JobExists if its model differs."""

    in_warm_start: bool
    """Whether the next round is the warm start."""

    def __init__(
        self,
        settings: JobSettings,
        layout: MessageLayout,
        weights: Tensors,
        variates: Tensors | None = None,
    ) -> None:
        self.layout = layout
        self._settings = settings
        self._coordinator = (
            EmbeddedCoordinator(settings.state_dir)
            if settings.address is None
            else Coordinator(settings.address, token=settings.token, tls=settings.tls)
        )
        self._options: dict[str, Any] = {}
        self._warnings: set[str] = set()
        self.round: BridgedRound | None = None
        try:
            self._open_job(weights, variates)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._coordinator.close()

    @cached_property
    def weights(self) -> Tensors:
        return self.job.weights()

    def variates(self, connection: str | None = None) -> Tensors:
        """`c` as the open round takes it, or the `c_i` of a connection's member."""
        if connection is not None:
            # One that has just departed may be sent anything, since its reply will not count.
            with suppress(MemberEvicted, MemberNotFound):
                return self.job.variates(self.roster.member(connection))
        return round_variate_of(self.job)

    def correction(self, c: Tensors, connection: str) -> Tensors:
        c_i = self.variates(connection)
        return self.in_variate_dtypes({n: equations.correction(c[n], c_i[n]) for n in c})

    def in_variate_dtypes(self, tensors: Tensors) -> Tensors:
        return {s.name: tensors[s.name].astype(s.dtype, copy=False) for s in self.manifest.variates}

    def configure(self, **options: Any) -> None:
        """Sets the job's options, since a strategy's attributes may change between rounds."""
        options["retire_after_rounds"] = self._settings.retire_after_rounds
        if options != self._options:
            self.job.configure(**options)
            self._options = options

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def warn_of_ignored_weights(self) -> None:
        self.warn_once(
            f"the weights passed to the strategy are ignored: clients train from job "
            f"{self.job.name!r}'s own, without any change or noise that was added after the "
            "aggregation"
        )

    def round_number(self, server_round: int) -> int:
        """The job's number for one of Flower's, which start from 1 in every run."""
        return 0 if self.in_warm_start else max(server_round + self._rounds_before_run, 0)

    def start_run(self) -> None:
        self._rounds_before_run = self.model

    def reserved_config(self, number: int, connection: str) -> dict[str, Any]:
        """What a stateless client needs beside the user's config."""
        config = {LAYOUT: self._layout_json, ROUND: number, JOB: self._calls.job.instance}
        config[MEMBER] = self.roster.member(connection)
        if self.round is not None and connection in self.round.connections:
            config[COUNTED_ROUNDS] = self.round.counted_rounds(connection)
            if spent := self.roster.privacy_spent(connection):
                config[EPSILON], config[DELTA] = spent.epsilon, spent.delta
        return config

    def abandon_round(self) -> None:
        """Discards a round that a crashed Flower server, or this one, has left open."""
        status = self.job.status()
        if status.round is not None:
            log.warning("discarding the unfinished round of job %r", self.job.name)
            self.job.abort_round()
        self.round = None
        self._follow(status.model)

    def open_round(
        self, connections: Iterable[str], site_fraction: float | None, config: Mapping[str, Any]
    ) -> BridgedRound:
        self.round = BridgedRound(
            self.job, self._calls, self.roster, connections, site_fraction, config
        )
        self._follow(max(self.round.number - 1, 0))
        return self.round

    def open_round_for_results(self, connections: Sequence[str], fraction: float) -> BridgedRound:
        """Opens a round for results that came without one, as in users' unit tests."""
        self.abandon_round()
        self.roster.match(connections)
        if fraction and not self.in_warm_start:  # so that |S| / N is `fraction`
            self.roster.add_placeholders(round(len(set(connections)) / fraction))
        return self.open_round([c for c in connections if c in self.roster], None, {})

    def end_round(self, server_round: int, *, keep: bool) -> bool:
        """Closes or discards the round, and returns whether it was kept."""
        self.round = None
        if not keep:
            log.warning("the round is discarded, and job %r stays as it was", self.job.name)
            with suppress(WrongState):  # a rollback has discarded it already
                self.job.abort_round()
            return False
        try:
            self.model = self.job.close_round().number
        except WrongState:
            if self.job.status().model == self.model:
                raise
            return False  # a rollback came after the last update
        self.__dict__.pop("weights", None)
        if self.in_warm_start:  # it took one of Flower's rounds, and none of the job's
            self.in_warm_start, self._rounds_before_run = False, -server_round
        return True

    def record_evaluation(
        self, connection: str, loss: Any, examples: Any, metrics: Mapping[str, Any]
    ) -> bool:
        """Puts a member's result into the job's history, if it has a loss. False if malformed."""
        try:
            examples = whole_number(examples, "its number of examples", 1, MAX_EXAMPLES)
            if loss is None:
                return True
            if not math.isfinite(real_number(loss, "its loss")):
                raise InvalidRequest(f"its loss is {loss}")
            if connection not in self.roster.connected:
                return True  # its client was never asked, and enrolling it would change c
            if connection not in self.roster:
                raise InvalidRequest("it is not a member")
            result = Evaluation(loss=loss, examples=examples, metrics=finite_numbers(metrics))
            member = self.roster.member(connection)
            send = partial(self._calls.submit_evaluation, member, self.model)
            send_within_limits(send, result, member)
        except CLIENT_ERRORS as error:
            why = printable(str(error))
            log.warning("the evaluation of client %s is left out: %s", quoted(connection), why)
            return False
        return True

    def record_metrics(self, metrics: Mapping[str, Any]) -> None:
        try:
            if numbers := finite_numbers(metrics):
                self.job.record_metrics(self.model, numbers)
        except CLIENT_ERRORS as error:
            log.warning("the history leaves out the metrics of model %d: %s", self.model, error)

    def _follow(self, latest: int) -> None:
        """Moves to the job's latest model, so that clients train from it after a rollback."""
        if latest != self.model:
            log.warning("job %r has moved to model %d from elsewhere", self.job.name, latest)
            self._rounds_before_run += latest - self.model
            self.model = latest
            self.__dict__.pop("weights", None)

    def _open_job(self, weights: Tensors, variates: Tensors | None) -> None:
        options = self._settings.options
        at_creation = ["corrected", "averaging", "download_compression", "server_optimizer"]
        if options["server_optimizer"] != "sgd":
            at_creation.append("server_learning_rate")
        self.job = self._coordinator.create_job(
            self._settings.name,
            weights,
            **self.layout.as_arguments(),
            initial_variates=variates,
            exist_ok=True,
            manual=True,
            weighting=_JOB_WEIGHTING[self._settings.weighting],
            warm_start=self._settings.warm_start,
            **{name: options[name] for name in at_creation},
        )
        self.manifest = manifest_of(self.job)
        self.layout = replace(self.layout, uncorrected=sorted(self.manifest.uncorrected))
        self._layout_json = self.layout.to_json()
        status = self.job.status()
        if changed := {
            name: options[name]
            for name in _ALGORITHM_OPTIONS
            if options[name] != getattr(status.options, name)
        }:
            self.job.configure(**changed)
        self._calls = SiteCalls(
            connection_of(self._coordinator), reference_of(self.job), self.manifest
        )
        self.roster = Roster(self.job, weighted=self._settings.weighting == "examples")
        self.model = self._rounds_before_run = status.model
        self.in_warm_start = self._settings.warm_start and not self.model and not self.job.history()
        if self.model:
            log.info("resuming job %r after its round %d", self.job.name, self.model)


class BridgedStrategy:
    """What the strategies of both APIs have in common."""

    _settings: JobSettings
    _opened: Bridge | None = None

    @property
    def job(self) -> Job:
        """The job behind this strategy, with its models, variates, history and status."""
        return self._bridge.job

    def close(self) -> None:
        """Stops the embedded service, which otherwise runs until the strategy is collected."""
        if self._opened is not None:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _bridge(self) -> Bridge:
        if self._opened is None:
            raise WrongState("the strategy has no job until start or open_job is called")
        return self._opened
