"""Defers Lightning's clipping until the correction has been added."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from fedscaffold.torch._trainers.rounds import replaced


class DeferredClipping:
    def __init__(self) -> None:
        self._deferred: dict[int, list[Callable[[], object]]] = {}
        self._is_releasing = False

    def installed(self, precision_plugin: Any) -> AbstractContextManager[None]:
        """Replaces the plugin's clipping methods, for automatic and for manual optimization."""
        automatic, manual = precision_plugin._clip_gradients, precision_plugin.clip_gradients

        def defer_automatic(module: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if module.automatic_optimization:
                self._defer(optimizer, partial(automatic, module, optimizer, *args, **kwargs))

        def defer_manual(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self._defer(optimizer, partial(manual, optimizer, *args, **kwargs))

        return replaced(
            precision_plugin, _clip_gradients=defer_automatic, clip_gradients=defer_manual
        )

    def release(self, optimizer: torch.optim.Optimizer) -> None:
        for clip in self._deferred.pop(id(optimizer), ()):
            with replaced(self, _is_releasing=True):
                clip()

    def _defer(self, optimizer: Any, clip: Callable[[], object]) -> None:
        if self._is_releasing:
            clip()
        else:
            unwrapped = getattr(optimizer, "optimizer", optimizer)
            self._deferred.setdefault(id(unwrapped), []).append(clip)
