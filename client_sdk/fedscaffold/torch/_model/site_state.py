"""A `state_dir`: the local tensors and the optimizer's state, for a site that restarts."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fedscaffold._contract.checks import listed
from fedscaffold._contract.files import make_directory, replacing
from fedscaffold._contract.manifest import TensorSpec, differences, summarised
from fedscaffold._site.assignment import Assignment
from fedscaffold._site.evaluator import Evaluator
from fedscaffold.errors import CorruptData, InvalidRequest, WrongState
from fedscaffold.torch._arrays import array_dtype
from fedscaffold.torch._model.names import first_names, named_tensors
from fedscaffold.torch._processes import Processes

Optimizers = Sequence[torch.optim.Optimizer]

_FORMAT = "fedscaffold-site-state"
_VERSION = 1
_FIELDS = {"owner": str | None, "tensors": dict, "optimizer": str, "optimizer_state": dict}

# The file that each live tensor or optimizer is at least as new as. Restoring it again would undo
# what the user did between rounds.
_up_to_date: Any = WeakIdKeyDictionary()
# The member whose local tensors each live layer holds, or each client's statistics go with.
_trained_for: Any = WeakIdKeyDictionary()
# The devices of each restored optimizer's parameters, until it takes a step.
_restored_on: Any = WeakIdKeyDictionary()
_GO_ON = "go-on-without-state"


def note_local_state(member: Assignment, model: torch.nn.Module) -> None:
    """Marks the model's local tensors as this member's."""
    for holder in filter(lambda h: h is not None, (member.statistics, *model.modules())):
        _trained_for[holder] = member.owner


def check_local_state(
    member: Assignment | Evaluator,
    model: torch.nn.Module,
    local: Collection[str],
    state: "SiteState | None",
) -> None:
    """Refuses a member that has trained local tensors, which neither `model` nor `state` holds."""
    if not (local and member.counted_rounds) or (state is not None and state.permits_resuming):
        return
    layers = [m for m in model.modules() if m._parameters or m._buffers]
    if all(_trained_for.get(layer) == member.owner for layer in layers):
        return
    # A site that has not restarted may evaluate a copy of its model.
    if isinstance(member, Evaluator) and member.statistics in _trained_for:
        return
    cause = "this call has no state_dir" if state is None else "its state_dir holds no state"
    raise WrongState(
        f"this site has trained in {member.counted_rounds} of the job's rounds, but {cause}, so "
        f"the local tensors {listed(local)} would start again; give train, and load in evaluate, "
        "the site's state_dir. If the state is lost, or you restore it yourself, put an empty file "
        f"named {_GO_ON} in a state_dir, and the site goes on with what its model holds"
    )


class SiteState:
    """The file in a `state_dir` that holds one member's state."""

    def __init__(self, directory: str | os.PathLike[str], owner: str | None) -> None:
        self._path = Path(directory).expanduser().resolve() / "site-state.pt"
        self._owner = owner

    @property
    def permits_resuming(self) -> bool:
        return self._path.exists() or self._path.with_name(_GO_ON).exists()

    @property
    def tensor_names(self) -> set[str]:
        return set(self._saved["tensors"]) if self._saved else set()

    def restore(
        self,
        model: torch.nn.Module,
        local: Mapping[str, torch.Tensor],
        optimizers: Optimizers,
        processes: Processes,
    ) -> None:
        """Restores every process from the first one's file: others may be on other machines."""

        def read() -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
            make_directory(self._path.parent)  # so that it fails before any training
            self.restore_tensors(local)
            others_need = local if processes.count > 1 else {}
            copies = {name: tensor.detach().cpu() for name, tensor in others_need.items()}
            return copies, self._unrestored_state(optimizers)

        tensors, state = processes.from_first(read)
        if not processes.is_first:
            for name, tensor in tensors.items():
                local[name].detach().copy_(tensor)
        for position, optimizer in enumerate(optimizers):
            if state is not None and _up_to_date.get(optimizer) != self._path:
                _load_state(model, optimizer, position, state)
            _up_to_date[optimizer] = self._path
        vars(self).pop("_saved", None)

    def restore_tensors(self, local: Mapping[str, torch.Tensor]) -> None:
        saved = self._owner and self._saved and self._saved["owner"]
        if saved and saved != self._owner:
            raise InvalidRequest(
                f"{self._path} belongs to {saved}, not to {self._owner}; "
                "give each site and job its own state_dir"
            )
        behind = {name: t for name, t in local.items() if _up_to_date.get(t) != self._path}
        if behind and self._saved:
            tensors = self._saved["tensors"]
            if problems := differences(_specs(tensors), _specs(local)):
                raise InvalidRequest(
                    f"the model's local tensors do not match {self._path}: {summarised(problems)}"
                )
            with torch.no_grad():
                for name, tensor in behind.items():
                    tensor.copy_(tensors[name])
        for tensor in behind.values():
            _up_to_date[tensor] = self._path

    def _unrestored_state(self, optimizers: Optimizers) -> dict[str, Any] | None:
        """What is saved of the optimizers, unless they have had it already."""
        if all(_up_to_date.get(o) == self._path for o in optimizers) or not self._saved:
            return None
        kind, state = self._saved["optimizer"], self._saved["optimizer_state"]
        if state and kind != _kind(optimizers):
            raise InvalidRequest(
                f"{self._path} holds the state of {kind}, not of {_kind(optimizers)}; "
                "use that optimizer, or a new state_dir"
            )
        return dict(state)

    def save(
        self,
        model: torch.nn.Module,
        local: Mapping[str, torch.Tensor],
        optimizers: Optimizers,
    ) -> None:
        tensors = named_tensors(model)
        state: dict[str, Any] = {}
        for position, optimizer in enumerate(optimizers):
            packed = optimizer.state_dict()
            names = _names_by_index(model, optimizer, position, packed)
            state |= {names[i]: kept for i, kept in packed["state"].items() if i in names}
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "owner": self._owner,
            "tensors": {name: tensors[name].detach() for name in local},
            "optimizer": _kind(optimizers),
            "optimizer_state": state,
        }
        with replacing(self._path, sole_writer=True) as draft, draft.open("wb") as file:
            torch.save(content, file)
        self._path.with_name(_GO_ON).unlink(missing_ok=True)  # a later loss is refused again
        for name in local:
            _up_to_date[tensors[name]] = self._path

    @cached_property
    def _saved(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        if torch.__version__ < "2.10":  # a TorchVersion, which compares as a version does
            warnings.warn(
                f"torch {torch.__version__} can be made to run code by a file that it loads "
                f"(CVE-2026-24747); upgrade to 2.10, or let nobody else write to {self._path}",
                stacklevel=1,
            )
        try:
            # Mapped, so that checking the owner each round does not read the tensors.
            content = torch.load(self._path, "cpu", weights_only=True, mmap=os.name == "posix")
        except PermissionError:
            raise
        except Exception as error:  # torch raises a different kind for each damage
            raise CorruptData(f"{self._path} is damaged ({type(error).__name__})") from error
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise CorruptData(f"{self._path} is not a site's state")
        if content.get("version") != _VERSION:
            raise InvalidRequest(
                f"{self._path} has format version {content.get('version')!r}; "
                f"this fedscaffold reads version {_VERSION}, so upgrade it"
            )
        if not all(isinstance(content.get(key, 0), kind) for key, kind in _FIELDS.items()):
            raise CorruptData(f"{self._path} is damaged (a field is missing)")
        return content


def _specs(tensors: Mapping[str, torch.Tensor]) -> list[TensorSpec]:
    return [TensorSpec(name, array_dtype(name, t), tuple(t.shape)) for name, t in tensors.items()]


def _kind(optimizers: Optimizers) -> str:
    return " and ".join(type(optimizer).__name__ for optimizer in optimizers)


def _load_state(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, position: int, state: dict[str, Any]
) -> None:
    """Restores an optimizer's state. Learning rates and other settings stay as they are."""
    packed = optimizer.state_dict()
    names = _names_by_index(model, optimizer, position, packed)
    packed["state"] = {index: state[name] for index, name in names.items() if name in state}
    _load_optimizer(optimizer, packed)
    _restored_on[optimizer] = _devices(optimizer)


def follow_model(optimizer: torch.optim.Optimizer) -> None:
    """A loop may move the model before its first step, and leave a restored state behind."""
    if (before := _restored_on.pop(optimizer, None)) and before != _devices(optimizer):
        _load_optimizer(optimizer, optimizer.state_dict())


def _devices(optimizer: torch.optim.Optimizer) -> list[torch.device]:
    return [parameter.device for group in optimizer.param_groups for parameter in group["params"]]


def _load_optimizer(optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> None:
    """Puts the state on the devices that the parameters are on now."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(packed)
    optimizer.param_groups[:] = groups  # the user may hold the old dictionaries


def _names_by_index(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, position: int, packed: dict[str, Any]
) -> dict[int, str]:
    """The parameters' names, which outlast a change in their order or grouping."""
    names = first_names(model)
    prefix = f"{position}:" if position else ""
    return {
        index: prefix + names.get(id(parameter), f"#{index}")
        for group, indices in zip(optimizer.param_groups, packed["param_groups"], strict=True)
        for parameter, index in zip(group["params"], indices["params"], strict=True)
    }
