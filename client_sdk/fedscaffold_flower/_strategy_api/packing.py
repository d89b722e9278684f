"""Writes and reads the `Strategy` API's lists of unnamed tensors, for each `variates_on`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from flwr.common import FitRes, Parameters, Scalar, ndarrays_to_parameters

from fedscaffold._contract.arrays import variates_in_order
from fedscaffold._contract.checks import Refusal
from fedscaffold._contract.manifest import FLOATS, Array, Tensors
from fedscaffold._tooling import Update
from fedscaffold.errors import InvalidUpdate
from fedscaffold_flower._bridge.bridge import Bridge
from fedscaffold_flower._bridge.round import CLIENT_ERRORS, BridgedRound
from fedscaffold_flower._messages.contents import (
    FORM,
    LEAVE,
    named_form,
    read_npy,
    untrained_in,
    update_of_reply,
)
from fedscaffold_service.algorithms import mathematics


def read_parameters(parameters: Parameters, refusal: Refusal) -> list[Array]:
    if not hasattr(parameters, "tensors"):
        kind = type(parameters).__name__
        raise refusal(f"expected Parameters, as ndarrays_to_parameters makes them, not a {kind}")
    return [read_npy(blob, index, refusal) for index, blob in enumerate(parameters.tensors)]


class VariatesOnService:
    """The packing for stateless clients: the correction goes down, and metrics name the form."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge

    def parameters(self) -> Parameters:
        """The weights, and then `c`."""
        return self._pack(self._weights(), self.bridge.in_variate_dtypes(self.bridge.variates()))

    def config(
        self, config: Mapping[str, Scalar], number: int, connection: str
    ) -> dict[str, Scalar]:
        return {**config, **self.bridge.reserved_config(number, connection)}

    def for_fit(self, round: BridgedRound) -> dict[str, Parameters]:
        weights, c = self._weights(), self.bridge.variates()
        return {
            connection: self._pack(weights, self.bridge.correction(c, connection))
            for connection in round.connections
        }

    def for_evaluation(self, connections: Sequence[str]) -> dict[str, Parameters]:
        weights = self._weights()
        return {connection: _joined(weights, []) for connection in connections}

    def answered(self, connection: str) -> None:
        """A stateless client is sent the same whether it has answered before or not."""

    def submit(self, round: BridgedRound, results: Sequence[tuple[str, FitRes]]) -> None:
        for connection, result in results:
            self.bridge.roster.note_reply(connection, result.metrics)
            round.submit(connection, partial(self._read, connection, result))

    def before_end(
        self, round: BridgedRound, results: Sequence[tuple[str, FitRes]], counted: Sequence[str]
    ) -> None:
        """A stateless client has nothing to undo when a round does not count it."""

    def _read(self, connection: str, result: FitRes) -> Update | None:
        if result.metrics.get(LEAVE):
            return None
        return self._update(result, named_form(result.metrics))

    def _update(self, result: FitRes, form: str | None) -> Update:
        arrays = read_parameters(result.parameters, InvalidUpdate)
        weights, variates = self.bridge.layout.unpack(arrays, variates=form is not None)
        # NumPy code drifts between float32 and float64, and Flower's strategies let it.
        with np.errstate(over="ignore"):  # the service refuses the resulting infinity by name
            for name, x in self.bridge.weights.items():
                if x.dtype in FLOATS and weights[name].dtype.kind == "f":
                    weights[name] = weights[name].astype(x.dtype, copy=False)
        forms = {form: variates} if form else {}
        return update_of_reply(weights, forms, result.num_examples, result.metrics)

    def _weights(self) -> Parameters:
        return ndarrays_to_parameters(self.bridge.layout.list_weights(self.bridge.weights))

    def _pack(self, weights: Parameters, variates: Tensors) -> Parameters:
        packed = ndarrays_to_parameters(self.bridge.layout.list_variates(variates))
        return _joined(weights, packed.tensors)


@dataclass
class _ClientState:
    has_answered: bool = False
    enrollment: int | None = None
    own: Tensors | None = None
    """The variate that it holds, while that may differ from the service's `c_i`."""


class VariatesOnClients(VariatesOnService):
    """The packing for FL4Health's clients: weights and `c` go down, and weights and Δc_i up.

    Such a client adopts the first variates that it is sent as its own, and corrects its gradients
    by (sent − own). It keeps its new variate even when the round does not count it, so this class
    follows that variate, and brings the service's `c_i` to it with the next update that counts.
    """

    def __init__(self, bridge: Bridge) -> None:
        super().__init__(bridge)
        self._clients: defaultdict[str, _ClientState] = defaultdict(_ClientState)

    def config(
        self, config: Mapping[str, Scalar], number: int, connection: str
    ) -> dict[str, Scalar]:
        return dict(config)

    def for_fit(self, round: BridgedRound) -> dict[str, Parameters]:
        for connection in round.connections:
            client, enrollment = self._clients[connection], round.enrollment(connection)
            was_reset = client.enrollment not in (None, enrollment)
            if was_reset and client.has_answered and client.own is None:
                why = "its member was enrolled anew, so the variate that it holds is out of date"
                round.fail(connection, why)
                self.bridge.roster.turn_away(connection, "restart it to reset its variate")
            else:
                client.enrollment = enrollment
        return self.for_evaluation([c for c in round.connections if c in self.bridge.roster])

    def for_evaluation(self, connections: Sequence[str]) -> dict[str, Parameters]:
        for gone in self._clients.keys() - self.bridge.roster.connected:
            del self._clients[gone]
        weights, c = self._weights(), self.bridge.in_variate_dtypes(self.bridge.variates())
        usual = self._pack(weights, c)
        to_send = ((each, self._variates_to_send(c, each)) for each in connections)
        return {
            connection: _joined(usual, []) if variates is c else self._pack(weights, variates)
            for connection, variates in to_send
        }

    def answered(self, connection: str) -> None:
        self._clients[connection].has_answered = True

    def before_end(
        self, round: BridgedRound, results: Sequence[tuple[str, FitRes]], counted: Sequence[str]
    ) -> None:
        """Notes each client's own variate, before the round's end may retire it and reset `c_i`."""
        replies, counted_set = dict(results), set(counted)
        for connection in round.connections:
            client = self._clients[connection]
            # The service gives an untrained tensor c as its c_i, and the client does not.
            if connection in counted_set and not untrained_in(replies[connection].metrics):
                client.own = None
            elif connection in self.bridge.roster:
                # A malformed result says nothing about the client's variate.
                with suppress(*CLIENT_ERRORS):
                    client.own = client.own or self.bridge.variates(connection)
                    if connection in replies:
                        update = self._update(replies[connection], "variate_delta")
                        client.own = self._sum(client.own, self._change_in(update))

    def _variates_to_send(self, c: Tensors, connection: str) -> Tensors:
        """What to send so that (sent − own) is the client's correction. Usually `c` itself."""
        client = self._clients[connection]
        if not client.has_answered:  # it will adopt this as its own
            return client.own or self.bridge.variates(connection)
        if client.own is None:
            return c
        return self._sum(self.bridge.correction(c, connection), client.own)

    def _read(self, connection: str, result: FitRes) -> Update:
        if result.metrics.get(FORM, "variate_delta") != "variate_delta":
            raise InvalidUpdate("a client that keeps no variate needs variates_on='service'")
        update = self._update(result, "variate_delta")
        if (own := self._clients[connection].own) is None:
            return update
        return replace(update, variate=self._sum(own, self._change_in(update)), variate_delta=None)

    def _change_in(self, update: Update) -> Tensors:
        manifest = self.bridge.manifest
        arrays = variates_in_order(update.variate_delta or {}, manifest, "variates", InvalidUpdate)
        if not all(np.isfinite(array).all() for array in arrays):
            raise InvalidUpdate("the change in its variates is not finite")
        return {spec.name: array for spec, array in zip(manifest.variates, arrays, strict=True)}

    def _sum(self, a: Tensors, b: Tensors) -> Tensors:
        return self.bridge.in_variate_dtypes(
            {n: mathematics.weighted_sum([(1, a[n]), (1, b[n])], a[n].shape) for n in a}
        )


def _joined(head: Parameters, tail: list[bytes]) -> Parameters:
    """A new list, since Flower may empty the one that it sends. The blobs are shared."""
    return Parameters(head.tensors + tail, head.tensor_type)
