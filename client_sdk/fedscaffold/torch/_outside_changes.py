"""Notices parameters that change between the steps of their optimizer."""

from collections.abc import Mapping

import torch


class OutsideChanges:
    """Reads autograd's version counters, which every write moves but one through `.data`."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._changed: set[str] = set()
        self.after_step()

    def before_step(self) -> None:
        self._changed.update(
            name for name, p in self._parameters.items() if p._version != self._versions[name]
        )

    def after_step(self) -> None:
        self._versions = {name: p._version for name, p in self._parameters.items()}

    def names(self) -> list[str]:
        self.before_step()
        return [name for name in self._parameters if name in self._changed]
