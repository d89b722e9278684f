"""Holds back Lightning's clipping until the correction has been added."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from fedscaffold.torch._trainers.rounds import replaced


class HeldClipping:
    def __init__(self) -> None:
        self._held: dict[int, list[Callable[[], object]]] = {}
        self._is_releasing = False

    def installed(self, precision_plugin: Any) -> AbstractContextManager[None]:
        """One method runs `configure_gradient_clipping`, and manual optimization the other."""
        automatic, manual = precision_plugin._clip_gradients, precision_plugin.clip_gradients

        def hold_automatic(module: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if module.automatic_optimization:
                self._hold(optimizer, partial(automatic, module, optimizer, *args, **kwargs))

        def hold_manual(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self._hold(optimizer, partial(manual, optimizer, *args, **kwargs))

        return replaced(
            precision_plugin, _clip_gradients=hold_automatic, clip_gradients=hold_manual
        )

    def release(self, optimizer: torch.optim.Optimizer) -> None:
        for clip in self._held.pop(id(optimizer), ()):
            with replaced(self, _is_releasing=True):
                clip()

    def _hold(self, optimizer: Any, clip: Callable[[], object]) -> None:
        if self._is_releasing:
            clip()
        else:
            unwrapped = getattr(optimizer, "optimizer", optimizer)
            self._held.setdefault(id(unwrapped), []).append(clip)
