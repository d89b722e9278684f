"""SCAFFOLD for Flower's Message API. The clients are stateless: see `clientapp`."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedscaffold import TLS, Job
from fedscaffold._contract.checks import positive_number, quoted, whole_number
from fedscaffold._contract.credentials import Token
from fedscaffold.errors import InvalidOption, InvalidRequest
from fedscaffold_flower._bridge import log
from fedscaffold_flower._bridge.bridge import (
    Bridge,
    BridgedStrategy,
    JobSettings,
    Weighting,
    algorithm_options,
    checked_fraction,
)
from fedscaffold_flower._bridge.embedded import StateDir
from fedscaffold_flower._bridge.roster import NAME_TIMEOUT
from fedscaffold_flower._messages.contents import (
    ARRAYS,
    CONFIG,
    CORRECTION,
    EXAMPLES,
    NAME,
    from_record,
    mean_record,
    metrics_in,
    to_record,
    update_in,
    without_reserved_metrics,
)
from fedscaffold_flower._messages.layout import layout_of_names

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Scaffold"]

MetricsFn = Callable[[list[RecordDict], str], MetricRecord]
EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class Scaffold(BridgedStrategy, Strategy):
    """Creates or resumes a job when it is started, and runs it. See docs/flower.md."""

    def __init__(
        self,
        *,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        train_metrics_aggr_fn: MetricsFn | None = None,
        evaluate_metrics_aggr_fn: MetricsFn | None = None,
        accept_failures: bool = True,
        learning_rate: float = 1.0,
        model: "nn.Module | None" = None,
        local: Iterable[str] = (),
        buffers: Iterable[str] = (),
        frozen: Iterable[str] = (),
        tied: Mapping[str, str] | None = None,
        address: str | None = None,
        job: str = "flower",
        state_dir: StateDir | None = None,
        token: Token | None = None,
        tls: TLS | bool | None = None,
        weighting: Weighting = "uniform",
        warm_start: bool = False,
        retire_after_rounds: int = 10,
        ask_names: bool = False,
        **options: Any,
    ) -> None:
        self.fraction_train = checked_fraction(fraction_train, "fraction_train")
        self.fraction_evaluate = checked_fraction(fraction_evaluate, "fraction_evaluate")
        count = partial(whole_number, least=1, refusal=InvalidOption)
        self.min_train_nodes = count(min_train_nodes, "min_train_nodes")
        self.min_evaluate_nodes = count(min_evaluate_nodes, "min_evaluate_nodes")
        self.min_available_nodes = count(min_available_nodes, "min_available_nodes")
        self.train_metrics_aggr_fn = train_metrics_aggr_fn or mean_record
        self.evaluate_metrics_aggr_fn = evaluate_metrics_aggr_fn or mean_record
        self.accept_failures = accept_failures
        self.learning_rate = positive_number(learning_rate, "learning_rate", InvalidOption)
        self._describe = partial(
            layout_of_names, model=model, local=local, buffers=buffers, frozen=frozen, tied=tied
        )
        self._settings = JobSettings(
            name=job,
            address=address,
            state_dir=state_dir,
            token=token,
            tls=tls,
            weighting=weighting,
            warm_start=warm_start,
            retire_after_rounds=retire_after_rounds,
            ask_names=ask_names,
            options=algorithm_options(options, self.learning_rate),
        )
        self._asked_to_evaluate = 0

    def open_job(self, initial_arrays: ArrayRecord) -> Job:
        """Creates or resumes the job. `start` does this; call it sooner to read the job's state."""
        if self._opened is None:
            layout, weights = self._describe(from_record(initial_arrays, InvalidRequest))
            self._opened = Bridge(self._settings, layout, weights)
        self._opened.configure(server_learning_rate=self.learning_rate)
        return self.job

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        """Runs `num_rounds` more rounds, from the job's latest model."""
        self.open_job(initial_arrays)
        self._bridge.start_run()
        evaluate = None if evaluate_fn is None else partial(self._evaluate, evaluate_fn)
        result = super().start(
            grid, self._arrays(), num_rounds, timeout, train_config, evaluate_config, evaluate
        )
        result.arrays = result.arrays or self._arrays()
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Opens a round. The model comes from the service, and `arrays` only starts a new job."""
        self.open_job(arrays)
        bridge = self._bridge
        bridge.abandon_round()
        fraction = 1.0 if bridge.in_warm_start else self.fraction_train
        if not (chosen := self._choose(grid, fraction, self.min_train_nodes)):
            return []
        number = bridge.round_number(server_round)
        round = bridge.open_round(chosen, fraction, {**config, "server-round": number})
        weights, c = self._arrays(), bridge.variates()
        if any(name in arrays and arrays[name].data != x.data for name, x in weights.items()):
            bridge.warn_of_ignored_weights()
        messages = []
        for node in round.connections:
            content = RecordDict({ARRAYS: weights, CONFIG: self._config(config, number, node)})
            content[CORRECTION] = to_record(bridge.correction(c, node))
            messages.append(Message(content, int(node), MessageType.TRAIN))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The new weights and the clients' metrics, or None twice if the round is discarded."""
        if (round := self._bridge.round) is None:
            return None, None
        contents = _contents_by_node(replies)
        for node, content in contents.items():
            self._bridge.roster.note_reply(node, metrics_in(content))
            round.submit(node, partial(update_in, content))
        counted = round.collect(accept_failures=self.accept_failures, flower_saw_failures=False)
        if not self._bridge.end_round(server_round, keep=counted is not None) or counted is None:
            return None, None
        return self._arrays(), _mean(self.train_metrics_aggr_fn, [contents[n] for n in counted])

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.open_job(arrays)
        chosen = self._choose(grid, self.fraction_evaluate, self.min_evaluate_nodes)
        chosen = self._bridge.roster.evaluators(chosen)
        self._asked_to_evaluate, number = len(chosen), self._bridge.round_number(server_round)
        weights = self._arrays() if chosen else arrays
        contents: dict[str, Any] = {
            n: {ARRAYS: weights, CONFIG: self._config(config, number, n)} for n in chosen
        }
        return [Message(RecordDict(c), int(n), MessageType.EVALUATE) for n, c in contents.items()]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        valid, unrecorded = [], False
        for node, content in _contents_by_node(replies).items():
            metrics = metrics_in(content)
            examples = metrics.pop(EXAMPLES, None)
            loss = metrics.pop("loss", metrics.get("eval_loss"))
            if self._bridge.record_evaluation(node, loss, examples, metrics):
                valid.append(content)
                unrecorded |= loss is None or node not in self._bridge.roster
        if not self.accept_failures and len(valid) < self._asked_to_evaluate:
            return None
        means = _mean(self.evaluate_metrics_aggr_fn, valid)
        if means and unrecorded:  # the history takes only a member's result that has a loss
            self._bridge.record_metrics(means)
        return means

    def summary(self) -> None:
        log.info("\t├── SCAFFOLD job: %r", self._settings.name)
        log.info("\t├── Server learning rate: %s", self.learning_rate)
        log.info("\t└── Share: train %s, evaluate %s", self.fraction_train, self.fraction_evaluate)

    def _arrays(self) -> ArrayRecord:
        return to_record({name: self._bridge.weights[name] for name in self._bridge.layout.names})

    def _config(self, config: ConfigRecord, number: int, node: str) -> ConfigRecord:
        reserved = self._bridge.reserved_config(number, node)
        return ConfigRecord({**config, **reserved, "server-round": number})

    def _choose(self, grid: Grid, fraction: float, at_least: int) -> list[str]:
        if fraction == 0:
            return []
        roster, ask_names = self._bridge.roster, self._settings.ask_names
        connected = _every_node(grid, max(self.min_available_nodes, at_least))
        roster.match(connected, partial(_ask_names, grid) if ask_names else None)
        members = [node for node in connected if node in roster]
        wanted = max(int(fraction * len(members)), at_least)
        return random.sample(members, min(wanted, len(members)))

    def _evaluate(
        self, evaluate_fn: EvaluateFn, server_round: int, arrays: ArrayRecord
    ) -> MetricRecord | None:
        metrics = evaluate_fn(self._bridge.round_number(server_round), arrays)
        self._bridge.record_metrics(metrics or {})
        return metrics


def _mean(aggregate: MetricsFn, contents: Sequence[RecordDict]) -> MetricRecord | None:
    if not contents:
        return None
    return aggregate([without_reserved_metrics(content) for content in contents], EXAMPLES)


def _every_node(grid: Grid, minimum: int) -> list[str]:
    """Waits for `minimum` nodes, and returns all that are connected."""
    announced = None
    while len(nodes := sorted(grid.get_node_ids())) < minimum:
        if announced != len(nodes):
            log.info("waiting for %d nodes; %d connected", minimum, announced := len(nodes))
        time.sleep(1)
    return [str(node) for node in nodes]


def _contents_by_node(replies: Iterable[Message]) -> dict[str, RecordDict]:
    """The first reply of each node, less the errors."""
    contents: dict[str, RecordDict] = {}
    for reply in replies:
        node = str(reply.metadata.src_node_id)
        if reply.has_error():
            log.warning("node %s replied with an error: %s", node, quoted(reply.error.reason))
        else:
            contents.setdefault(node, reply.content)
    return contents


def _ask_names(grid: Grid, new: Sequence[str]) -> dict[str, Any]:
    questions = [Message(RecordDict(), int(node), "query.fedscaffold_name") for node in new]
    answers = _contents_by_node(grid.send_and_receive(questions, timeout=NAME_TIMEOUT))
    return {
        node: record[NAME]
        for node, content in answers.items()
        for record in content.config_records.values()
        if NAME in record
    }
