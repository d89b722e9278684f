"""The attributes by which FL4Health's strategy shows its state. Here the service holds that."""

from typing import TYPE_CHECKING, Self

import numpy as np
from flwr.common import NDArrays, Parameters, ndarrays_to_parameters

from fedscaffold import Job
from fedscaffold._manifest import wide_dtype
from fedscaffold.errors import InvalidRequest
from fedscaffold_flower._arithmetic import Arithmetic
from fedscaffold_flower._bridge import Bridge
from fedscaffold_flower._layout import layout_of_model
from fedscaffold_flower._packed_job import read_parameters

if TYPE_CHECKING:
    from torch import nn


class StrategyState(Arithmetic):
    _bridge: Bridge
    _assigned_weights: NDArrays | None = None
    _assigned_variates: NDArrays | None = None

    @property
    def job(self) -> Job:
        """The job behind this strategy, with its models, variates, history and status."""
        return self._bridge.job

    @property
    def server_model_weights(self) -> NDArrays:
        """A copy of `x`. It can be assigned until the first round."""
        if self._assigned_weights is not None:
            return self._assigned_weights
        return [x.copy() for x in self._bridge.layout.list_weights(self._bridge.weights)]

    @server_model_weights.setter
    def server_model_weights(self, weights: NDArrays) -> None:
        self._assigned_weights = [np.array(x) for x in weights]

    @property
    def server_control_variates(self) -> NDArrays:
        """A copy of `c`. It can be assigned until the first round."""
        if self._assigned_variates is not None:
            return self._assigned_variates
        c = self._bridge.in_variate_dtypes(self._bridge.variates())
        return self._bridge.layout.list_variates(c)

    @server_control_variates.setter
    def server_control_variates(self, variates: NDArrays) -> None:
        self._assigned_variates = [np.array(c) for c in variates]

    def initialize_control_variates(
        self, initial_control_variates: Parameters | None, model: "nn.Module | None"
    ) -> Parameters:
        """The variates given, or else zeros for each parameter of `model` that needs gradients."""
        if initial_control_variates is not None:
            self._assigned_variates = read_parameters(initial_control_variates, InvalidRequest)
            return initial_control_variates
        if model is None:
            raise InvalidRequest(
                "pass initial_control_variates, or a model from which to make them as zeros"
            )
        layout, weights = layout_of_model(model)
        trainable = layout.list_variates(weights)
        self._assigned_variates = [np.zeros(x.shape, wide_dtype(x.dtype)) for x in trainable]
        return ndarrays_to_parameters(self._assigned_variates)

    def close(self) -> None:
        """Stops the embedded service, which otherwise runs until the strategy is collected."""
        self._bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _buffer_indices(self) -> set[int]:
        layout = self._bridge.layout
        buffers = set(layout.buffers)
        return {i for i, name in enumerate(layout.names) if layout.tied.get(name, name) in buffers}

    def _store_assigned(self) -> None:
        """What was assigned must reach the service or raise, and never be ignored."""
        if self._assigned_weights is None and self._assigned_variates is None:
            return
        layout = self._bridge.layout
        assigned = [*self.server_model_weights, *self.server_control_variates]
        self._assigned_weights = self._assigned_variates = None
        current = [*self.server_model_weights, *self.server_control_variates]
        if [a.shape for a in assigned] != [a.shape for a in current]:
            raise InvalidRequest("the weights or variates assigned do not have the model's shapes")
        assigned = [new.astype(old.dtype) for new, old in zip(assigned, current, strict=True)]
        if not all(map(np.array_equal, assigned, current)):
            self._bridge.start_over(*layout.unpack(assigned, variates=True))
