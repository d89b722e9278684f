"""SCAFFOLD for Flower's `Strategy` API, with the arguments and methods of FL4Health's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetPropertiesIns,
    MetricsAggregationFn,
    NDArrays,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fedscaffold import TLS
from fedscaffold._contract.checks import needs_extra, positive_number, quoted, whole_number
from fedscaffold._contract.credentials import Token
from fedscaffold._contract.equations import mean_metric
from fedscaffold.errors import InvalidOption, InvalidRequest
from fedscaffold_flower._bridge import log
from fedscaffold_flower._bridge.bridge import (
    JobSettings,
    Weighting,
    algorithm_options,
    checked_fraction,
)
from fedscaffold_flower._bridge.embedded import StateDir
from fedscaffold_flower._bridge.roster import NAME_TIMEOUT
from fedscaffold_flower._messages.contents import NAME, without_reserved
from fedscaffold_flower._messages.layout import checked_indices, layout_of_list, layout_of_model
from fedscaffold_flower._strategy_api.packing import (
    VariatesOnClients,
    VariatesOnService,
    read_parameters,
)
from fedscaffold_flower._strategy_api.state import StrategyState

if TYPE_CHECKING:
    from torch import nn

Config = dict[str, Scalar]
ConfigFn = Callable[[int], Config]
EvaluateFn = Callable[[int, NDArrays, Config], tuple[float, Config] | None]

_PACKINGS = {"clients": VariatesOnClients, "service": VariatesOnService}


class Scaffold(StrategyState, FedAvg):
    """Creates or resumes a job, and runs it with Flower's rounds. See docs/flower.md."""

    def __init__(
        self,
        *,
        fraction_fit: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_available_clients: int = 2,
        evaluate_fn: EvaluateFn | None = None,
        on_fit_config_fn: ConfigFn | None = None,
        on_evaluate_config_fn: ConfigFn | None = None,
        accept_failures: bool = True,
        initial_parameters: Parameters,
        fit_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        evaluate_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        weighted_eval_losses: bool = True,
        learning_rate: float = 1.0,
        initial_control_variates: Parameters | None = None,
        model: "nn.Module | None" = None,
        trainable: Iterable[int] | None = None,
        variates_on: Literal["clients", "service"] = "clients",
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
        if variates_on not in tuple(_PACKINGS):
            raise InvalidOption(
                f"variates_on must be 'clients' or 'service', not {quoted(variates_on)}"
            )
        if variates_on == "clients" and options.get("corrected") is not None:
            raise InvalidOption(
                "corrected needs variates_on='service': "
                "a client that keeps its own variates corrects every tensor"
            )
        self._variates_on = variates_on
        self.learning_rate = positive_number(learning_rate, "learning_rate", InvalidOption)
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
        minimum = whole_number(
            min_available_clients, "min_available_clients", 0, refusal=InvalidOption
        )
        FedAvg.__init__(
            self,
            fraction_fit=checked_fraction(fraction_fit, "fraction_fit"),
            fraction_evaluate=checked_fraction(fraction_evaluate, "fraction_evaluate"),
            min_fit_clients=min(2, minimum),
            min_evaluate_clients=min(2, minimum),
            min_available_clients=minimum,
            evaluate_fn=evaluate_fn,
            on_fit_config_fn=on_fit_config_fn,
            on_evaluate_config_fn=on_evaluate_config_fn,
            accept_failures=accept_failures,
            fit_metrics_aggregation_fn=fit_metrics_aggregation_fn,
            evaluate_metrics_aggregation_fn=evaluate_metrics_aggregation_fn,
        )
        self.weighted_eval_losses = weighted_eval_losses
        self.weighted_aggregation = weighting == "examples"

        self._assigned_weights = weights = read_parameters(initial_parameters, InvalidRequest)
        indices = None if trainable is None else checked_indices(trainable, weights)
        if indices is not None and initial_control_variates is None:
            zeros = [np.zeros_like(weights[index]) for index in indices]
            initial_control_variates = ndarrays_to_parameters(zeros)
        # A subclass may override this method, so only what it returns counts.
        packed_variates = self.initialize_control_variates(initial_control_variates, model)
        self._assigned_variates = variates = read_parameters(packed_variates, InvalidRequest)
        self._set_layout(layout_of_list(weights, variates, model, indices))
        self._offers_initial_parameters = True
        # A temporary embedded service starts only when needed, which keeps unit tests cheap.
        if address is not None or state_dir is not None:
            self._apply_attributes()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(job={self._settings.name!r})"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """The job's latest weights, and then `c`."""
        self._apply_attributes()
        self._bridge.start_run()
        self.initial_parameters = None
        return self._packing.parameters()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Opens a round. The model comes from the service, and not from `parameters`."""
        fraction = None if self._bridge.in_warm_start else self.fraction_fit
        return self._configure_fit(server_round, parameters, client_manager, fraction)

    def configure_fit_all(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Opens a round for every connected client, whatever `fraction_fit` is."""
        return self._configure_fit(server_round, parameters, client_manager, None)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Config]:
        """The new weights and `c`, or None if the round is discarded, and the clients' metrics."""
        self._refuse_assigned()
        replies = self._by_connection(results)
        round = self._bridge.round
        if unasked := round is None:
            if not replies:
                return None, {}
            self._apply_attributes()
            round = self._bridge.open_round_for_results([c for c, _ in replies], self.fraction_fit)
        assert round is not None
        self._packing.submit(round, replies)
        counted = round.collect(
            accept_failures=self.accept_failures, flower_saw_failures=bool(failures)
        )
        # A client that was sent nothing cannot be out of step after a discarded round.
        if counted or not unasked:
            self._packing.before_end(round, replies, counted or [])
        if not self._bridge.end_round(server_round, keep=counted is not None) or counted is None:
            return None, {}
        first = dict(reversed(replies))
        metrics = _aggregated(self.fit_metrics_aggregation_fn, [first[c] for c in counted])
        return self._packing.parameters(), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        if self.fraction_evaluate == 0:
            return []
        self._apply_attributes()
        number = self._bridge.round_number(server_round)
        proxies = self._choose(
            client_manager, self.fraction_evaluate, self.min_evaluate_clients, number
        )
        config = _config(self.on_evaluate_config_fn, number)
        chosen = self._bridge.roster.evaluators(proxies)
        return [
            (proxies[each], EvaluateIns(packed, self._packing.config(config, number, each)))
            for each, packed in self._packing.for_evaluation(chosen).items()
        ]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Config]:
        replies = self._by_connection(results)
        valid = [
            result
            for connection, result in replies
            if self._bridge.record_evaluation(
                connection, result.loss, result.num_examples, result.metrics
            )
        ]
        if not valid or (not self.accept_failures and (failures or len(valid) < len(replies))):
            return None, {}
        loss = mean_metric(
            (result.num_examples if self.weighted_eval_losses else 1, float(result.loss))
            for result in valid
        )
        metrics = _aggregated(self.evaluate_metrics_aggregation_fn, valid)
        if any(connection not in self._bridge.roster.connected for connection, _ in replies):
            self._bridge.record_metrics({**metrics, "loss": loss})  # no member to record them for
        return loss, metrics

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Config] | None:
        """Calls `evaluate_fn` with the weights and then the variates, and records its result."""
        result = super().evaluate(self._bridge.round_number(server_round), parameters)
        if result is not None:
            self._bridge.record_metrics({**result[1], "loss": result[0]})
        return result

    @cached_property
    def _packing(self) -> VariatesOnService:
        return _PACKINGS[self._variates_on](self._bridge)

    def _configure_fit(
        self,
        server_round: int,
        parameters: Parameters,
        manager: ClientManager,
        fraction: float | None,
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._apply_attributes()
        self._bridge.abandon_round()
        number = self._bridge.round_number(server_round)
        proxies = self._choose(manager, fraction, self.min_fit_clients, number)
        if not proxies:
            return []
        config = _config(self.on_fit_config_fn, number)
        round = self._bridge.open_round(proxies, 1.0 if fraction is None else fraction, config)
        to_send, count = self._packing.for_fit(round), len(self._layout.names)
        passed = getattr(parameters, "tensors", [])[:count]
        if to_send and next(iter(to_send.values())).tensors[:count] != passed:
            self._bridge.warn_of_ignored_weights()
        return [
            (proxies[each], FitIns(packed, self._packing.config(config, number, each)))
            for each, packed in to_send.items()
        ]

    def _choose(
        self, manager: ClientManager, fraction: float | None, at_least: int, number: int
    ) -> dict[str, ClientProxy]:
        """Makes every connected client a member, and returns `fraction` of them, or all."""
        chosen = everyone = _every_client(manager, self.min_available_clients)
        if fraction is not None:
            chosen = _sample(manager, fraction, at_least, self.min_available_clients)
        proxies = {str(client.cid): client for client in [*everyone, *chosen]}
        if self._variates_on == "clients" and any(map(_is_short_lived, everyone)):
            self._bridge.warn_once(
                "a SuperNode or a simulation makes a new client for each message, so a variate "
                "that the client keeps outside context.state is lost and training falls back to "
                "FedAvg; use variates_on='service'"
            )
        # FL4Health's clients set themselves up in get_properties, from the fit config.
        fit_config = partial(_config, self.on_fit_config_fn, number)
        ask = partial(_ask_names, proxies, fit_config) if self._settings.ask_names else None
        self._bridge.roster.match(list(proxies), ask)
        return {str(c.cid): c for c in chosen if str(c.cid) in self._bridge.roster}

    def _by_connection(self, results: Sequence[tuple[ClientProxy, Any]]) -> list[tuple[str, Any]]:
        # Tests of strategies often pass None for the client.
        replies = [(str(getattr(c, "cid", i)), result) for i, (c, result) in enumerate(results)]
        for connection, _ in replies:
            self._packing.answered(connection)
        return replies

    def _apply_attributes(self) -> None:
        self._refuse_assigned()
        self._bridge.configure(
            server_learning_rate=self.learning_rate, weighted_eval_losses=self.weighted_eval_losses
        )


def _config(config_fn: ConfigFn | None, number: int) -> Config:
    return config_fn(number) if config_fn else {"current_server_round": number}


def _aggregated(
    aggregate: MetricsAggregationFn | None, results: Sequence[FitRes | EvaluateRes]
) -> Config:
    if aggregate is None or not results:
        return {}
    return aggregate([(each.num_examples, without_reserved(each.metrics)) for each in results])


class OpacusScaffold(Scaffold):
    """Starts from the weights of `model` and zero variates. The clients add the noise."""

    def __init__(
        self,
        *,
        model: "nn.Module",
        fraction_fit: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_available_clients: int = 2,
        evaluate_fn: EvaluateFn | None = None,
        on_fit_config_fn: ConfigFn | None = None,
        on_evaluate_config_fn: ConfigFn | None = None,
        accept_failures: bool = True,
        fit_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        evaluate_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        weighted_eval_losses: bool = True,
        learning_rate: float = 1.0,
        **options: Any,
    ) -> None:
        # These are FL4Health's arguments. They and `options` go on to `Scaffold` by name.
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__", "options")}
        with needs_extra("opacus"):
            from opacus.grad_sample import AbstractGradSampleModule

        # Ghost clipping's wrapper is not a GradSampleModule.
        if not isinstance(model, AbstractGradSampleModule):
            raise InvalidRequest(
                f"model must be wrapped by Opacus, as in GradSampleModule(model), "
                f"and this is a plain {type(model).__name__}"
            )
        layout, weights = layout_of_model(model)
        initial_parameters = ndarrays_to_parameters(layout.list_weights(weights))
        super().__init__(initial_parameters=initial_parameters, **arguments, **options)


def _every_client(manager: Any, minimum: int) -> list[ClientProxy]:
    """Waits for `minimum` clients, and returns all that are connected."""
    if hasattr(manager, "sample_all"):  # as FL4Health's managers have
        return list(manager.sample_all(minimum))
    if manager.num_available() < minimum:
        log.info("waiting for %d clients to connect", minimum)
        manager.wait_for(minimum, timeout=24 * 3600)
    return list(manager.all().values())


def _sample(manager: Any, fraction: float, at_least: int, minimum: int) -> list[ClientProxy]:
    if hasattr(manager, "sample_fraction"):
        return list(manager.sample_fraction(fraction, minimum))
    size = max(int(fraction * manager.num_available()), at_least)
    return list(manager.sample(num_clients=size, min_num_clients=minimum))


def _is_short_lived(client: ClientProxy) -> bool:
    # By name, since Flower exports neither class and the second needs Ray.
    return type(client).__name__ in ("GridClientProxy", "RayActorClientProxy")


def _ask_names(
    clients: Mapping[str, ClientProxy],
    make_config: Callable[[], Mapping[str, Scalar]],
    new: Sequence[str],
) -> dict[str, Any]:
    config = make_config()

    def ask(connection: str) -> Any:
        question = GetPropertiesIns(dict(config))
        try:
            answer = clients[connection].get_properties(question, NAME_TIMEOUT, None)
        except Exception as error:  # Flower's transports share no error type
            log.warning("client %s gave no name: %s", quoted(connection), quoted(error))
            return None
        return answer.properties.get(NAME)

    with ThreadPoolExecutor() as threads:
        answers = zip(new, threads.map(ask, new), strict=True)
        return {connection: name for connection, name in answers if name is not None}
