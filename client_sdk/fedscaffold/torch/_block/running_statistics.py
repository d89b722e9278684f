"""Works out a site's own normalisation statistics from those that a round leaves in its model.

A round starts from the job's statistics, and a running average still holds a share of its start.
Putting the site's earlier statistics in that share gives what the site alone would have measured.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from fedscaffold._contract.manifest import Tensors
from fedscaffold._contract.module_names import is_running_statistic
from fedscaffold.torch._arrays import to_array
from fedscaffold.torch._model.names import ModelState


class RunningStatistics:
    """The statistics of one train block. Build it once the round's weights are in the model."""

    def __init__(self, state: ModelState) -> None:
        self._layers = [
            layer
            for layer in state.modules.values()
            if isinstance(layer, _NormBase) and layer.running_mean is not None
        ]
        self._uncounted = {
            layer: torch.zeros((), dtype=torch.int64, device="cpu")
            for layer in self._layers
            if isinstance(layer, _InstanceNorm)
        }
        self._batches_before = {layer: self._batches(layer) for layer in self._layers}

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Counts InstanceNorm's batches, which it does not do itself."""
        with ExitStack() as stack:
            for layer, count in self._uncounted.items():

                def count_batch(called: Any, *_: object, count: torch.Tensor = count) -> None:
                    count.add_(called.training)

                stack.enter_context(layer.register_forward_hook(count_batch))
            yield

    def own(self, changed: Mapping[str, torch.Tensor], start: Tensors, earlier: Tensors) -> Tensors:
        """The site's own statistics among the `changed` buffers.

        A frozen layer has none: it trained with the job's. They come in the model's order, which
        tells its first layer from its last.

        Args:
            start: The round's weights.
            earlier: The site's own statistics before the round.
        """
        own = {}
        shares = {
            id(statistic): self._share_of_start(layer)
            for layer in self._layers
            for statistic in (layer.running_mean, layer.running_var)
        }
        for name in filter(is_running_statistic, changed):
            own[name] = to_array(changed[name]).astype(np.float64)
            if name in earlier:
                gap = earlier[name].astype(np.float64) - start[name].astype(np.float64)
                own[name] += shares.get(id(changed[name]), 0.0) * gap
                if name.endswith("var"):
                    own[name] = own[name].clip(min=0)  # rounding may take it below
        return own

    def _batches(self, layer: _NormBase) -> int:
        count = self._uncounted.get(layer, layer.num_batches_tracked)  # type: ignore[call-overload]
        return 0 if count is None else int(count)

    def _share_of_start(self, layer: _NormBase) -> float:
        before, now = self._batches_before[layer], self._batches(layer)
        if now <= before:  # the loop has reset the layer
            return 0.0
        return before / now if layer.momentum is None else (1 - layer.momentum) ** (now - before)
