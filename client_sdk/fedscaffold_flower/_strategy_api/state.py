"""The attributes by which FL4Health's strategy shows its state, and its methods of arithmetic.

The attributes are plain lists until the job is opened from them; then the service holds the state.
The methods change neither their arguments nor the job.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.common import NDArrays, Parameters, ndarrays_to_parameters

from fedscaffold._contract.manifest import FLOATS, Array, wide_dtype
from fedscaffold.errors import InvalidRequest, WrongState
from fedscaffold_flower._bridge.bridge import Bridge, BridgedStrategy
from fedscaffold_flower._messages.layout import MessageLayout, layout_of_list, layout_of_model
from fedscaffold_flower._strategy_api.packing import read_parameters
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.algorithms.mathematics import difference, server_step

if TYPE_CHECKING:
    from torch import nn


class StrategyState(BridgedStrategy):
    learning_rate: float
    fraction_fit: float
    _layout: MessageLayout
    _shapes: tuple[list[tuple[int, ...]], ...]
    """Of the weights and variates for which `_layout` was made. Others may be assigned later."""
    _assigned_weights: NDArrays | None = None
    _assigned_variates: NDArrays | None = None
    _offers_initial_parameters = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in vars(StrategyState).items():
            if name.startswith(("aggregate", "compute_")) and getattr(cls, name) is not method:
                warnings.warn(
                    f"{cls.__name__}.{name} has no effect on training: the service aggregates",
                    stacklevel=3,
                )

    @property
    def server_model_weights(self) -> NDArrays:
        """`x`. Once the job exists this is a copy, and training refuses another."""
        if self._assigned_weights is not None:
            return self._assigned_weights
        return [x.copy() for x in self._layout.list_weights(self._bridge.weights)]

    @server_model_weights.setter
    def server_model_weights(self, weights: NDArrays) -> None:
        self._assigned_weights = [np.array(x) for x in weights]

    @property
    def server_control_variates(self) -> NDArrays:
        """`c`. Once the job exists this is a copy, and training refuses another."""
        if self._assigned_variates is not None:
            return self._assigned_variates
        bridge = self._bridge
        return bridge.layout.list_variates(bridge.in_variate_dtypes(bridge.job.variates()))

    @server_control_variates.setter
    def server_control_variates(self, variates: NDArrays) -> None:
        self._assigned_variates = [np.array(c) for c in variates]

    @property
    def initial_parameters(self) -> Parameters | None:
        """The weights and then `c`, or None once Flower has taken them."""
        if not self._offers_initial_parameters:
            return None
        return ndarrays_to_parameters([*self.server_model_weights, *self.server_control_variates])

    @initial_parameters.setter
    def initial_parameters(self, parameters: Parameters | None) -> None:
        self._offers_initial_parameters = parameters is not None
        if parameters is not None:
            arrays = read_parameters(parameters, InvalidRequest)
            count = len(self.server_model_weights) or len(arrays)
            self.server_model_weights = arrays[:count]
            if arrays[count:]:
                self.server_control_variates = arrays[count:]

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

    def aggregate(self, params: Sequence[NDArrays]) -> NDArrays:
        """The unweighted mean of the clients' lists. Integer means are exact, with ties to even."""
        return [_mean(arrays).reshape(arrays[0].shape) for arrays in _aligned(*params)]

    def compute_parameter_delta(self, params_1: NDArrays, params_2: NDArrays) -> NDArrays:
        """`params_1 − params_2`"""
        return [_in_dtype_of(difference(a, b), a, b) for a, b in _aligned(params_1, params_2)]

    def compute_updated_parameters(
        self, scaling_coefficient: float, original_params: NDArrays, parameter_updates: NDArrays
    ) -> NDArrays:
        """`original_params + scaling_coefficient · parameter_updates`"""
        return [
            _in_dtype_of(server_step(x, step.astype(np.float64), scaling_coefficient), x, step)
            for x, step in _aligned(original_params, parameter_updates)
        ]

    def compute_updated_weights(self, weights: NDArrays) -> NDArrays:
        """`x + learning_rate · (weights − x)`, but a buffer just takes its new value."""
        buffers, rate = self._buffer_indices(), self.learning_rate
        return [
            y.copy() if i in buffers else _in_dtype_of(server_step(x, difference(y, x), rate), x)
            for i, (x, y) in enumerate(_aligned(self.server_model_weights, weights))
        ]

    def compute_updated_control_variates(self, control_variates_update: NDArrays) -> NDArrays:
        """`c + fraction_fit · control_variates_update`. A real round uses the counted |S| / N."""
        return self.compute_updated_parameters(
            self.fraction_fit, self.server_control_variates, control_variates_update
        )

    @property
    def _bridge(self) -> Bridge:
        """The bridge, which opens the job on first use."""
        if self._opened is None:
            weights, variates = self.server_model_weights, self.server_control_variates
            if self._current_shapes() != self._shapes:
                self._set_layout(layout_of_list(weights, variates, None, None))
            named = self._layout.unpack([*weights, *variates], variates=True)
            self._opened = Bridge(self._settings, self._layout, *named)
            self._assigned_weights = self._assigned_variates = None
        return self._opened

    def _set_layout(self, layout: MessageLayout) -> None:
        self._layout, self._shapes = layout, self._current_shapes()

    def _current_shapes(self) -> tuple[list[tuple[int, ...]], ...]:
        lists = self.server_model_weights, self.server_control_variates
        return tuple([np.shape(array) for array in each] for each in lists)

    def _buffer_indices(self) -> set[int]:
        layout, shapes = self._layout, [np.shape(x) for x in self.server_model_weights]
        if not layout.trainable or shapes != self._shapes[0]:  # the layout is not of these weights
            return set()
        buffers = set(layout.buffers)
        return {i for i, name in enumerate(layout.names) if layout.tied.get(name, name) in buffers}

    def _refuse_assigned(self) -> None:
        """Refuses what was assigned once the job existed, which would be ignored in silence."""
        if self._opened is None or self._assigned_weights is self._assigned_variates is None:
            return
        assigned = [*self.server_model_weights, *self.server_control_variates]
        self._assigned_weights = self._assigned_variates = None
        stored = [*self.server_model_weights, *self.server_control_variates]
        if len(assigned) != len(stored) or not all(map(np.array_equal, assigned, stored)):
            raise WrongState(
                f"job {self.job.name!r} exists, so its weights and variates cannot be assigned; "
                "pass them to a new strategy, with another job name"
            )


def _aligned(*lists: Sequence[Any]) -> Iterator[list[Array]]:
    """The lists' arrays side by side. NumPy alone would broadcast, and `zip` would truncate."""
    if len({len(each) for each in lists}) > 1:
        raise InvalidRequest(f"the lists differ in length: {sorted({len(e) for e in lists})}")
    for index, values in enumerate(zip(*lists, strict=True)):
        arrays = [np.asarray(value) for value in values]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise InvalidRequest(f"the arrays at index {index} differ in shape: {sorted(shapes)}")
        yield arrays


def _mean(arrays: Sequence[Array]) -> Array:
    terms, size = [(1, array.reshape(-1)) for array in arrays], arrays[0].size
    dtype = np.result_type(*{array.dtype for array in arrays})
    if dtype.kind in "iub":
        return mathematics.exact_mean(terms, size, dtype)
    return _in_dtype_of(mathematics.bounded_mean(terms, len(terms), size), *arrays)


def _in_dtype_of(result: Array, *sources: Array) -> Array:
    """`result`, which is float64, in the widest floating dtype of its sources."""
    floats = [source.dtype for source in sources if source.dtype in FLOATS]
    return np.asarray(result, max(floats, key=lambda dtype: dtype.itemsize, default=np.float64))
