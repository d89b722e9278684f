"""A site's model, checked against its job and sorted by what a round does with each tensor."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.manifest import Tensors, summarised
from fedscaffold._site.assignment import Assignment
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._arrays import to_array, to_tensor
from fedscaffold.torch._model.description import aliases, can_be_trained
from fedscaffold.torch._model.loading import layout_differences, put_weights
from fedscaffold.torch._model.names import ModelState, matching, named_tensors, without_fingerprints


class BoundModel:
    def __init__(self, model: torch.nn.Module, assignment: Assignment) -> None:
        self._model = model
        state = ModelState(model)
        weights = without_fingerprints(assignment.weights, state.opaque, assignment.local)
        self._job = assignment = replace(assignment, weights=weights)
        self._tensors = tensors = state.tensors
        stays = matching(tensors, assignment.local).difference(assignment.weights)
        self.local = {name: tensor for name, tensor in tensors.items() if name in stays}
        self._shared = {name: tensor for name, tensor in tensors.items() if name not in stays}
        if problems := self._layout_differences() or [*self._tie_differences(), *self._retrained()]:
            raise InvalidRequest(f"the model does not match the job: {summarised(problems)}")
        self.trainable = {name: tensors[name] for name in assignment.correction}
        self._uploaded = [
            name
            for name in assignment.weights
            if name not in assignment.frozen and name not in assignment.tied
        ]
        self.buffers = [name for name in self._uploaded if name not in self.trainable]

    def load(self) -> None:
        put_weights(self._model, self._job.weights, self.local)

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of `names` whose bits are no longer what was loaded."""
        now = named_tensors(self._model)
        sent = self._job.weights
        return [n for n in names if n in sent and not _same_bits(now[n], to_tensor(sent[n]))]

    def trained_weights(self) -> Tensors:
        # A module may replace a buffer, where BatchNorm changes it in place.
        now = named_tensors(self._model)
        problems = [
            f"parameter {quoted(name)} was replaced"
            for name, parameter in self.trainable.items()
            if now.get(name) is not parameter
        ]
        problems = problems or [*self._retrained()]
        problems += [
            f"tensor {quoted(name)} is frozen in the job, but has changed"
            for name in self.changed(sorted(self._job.frozen))
        ]
        if problems:
            raise InvalidRequest(f"the model changed during the round: {summarised(problems)}")
        return {name: to_array(now[name]) for name in self._uploaded}

    def _layout_differences(self) -> list[str]:
        job = self._job
        unsent = {*job.frozen, *job.tied}.difference(job.weights)
        sent = {name: tensor for name, tensor in self._shared.items() if name not in unsent}
        return layout_differences(self._model, sent, job.weights, casts=False)

    def _tie_differences(self) -> Iterator[str]:
        job, tied = self._job, aliases(self._shared)
        for alias, name in job.tied.items():
            if tied.get(alias, alias) != tied.get(name, name):
                yield f"tensor {quoted(alias)} is tied to {quoted(name)} in the job only"
        # Without the job's ties, as under Flower, an alias shows by having no correction.
        corrected: dict[str, str] = {}
        for name in job.correction:
            if (other := corrected.setdefault(tied.get(name, name), name)) != name:
                yield f"tensor {quoted(name)} is tied to {quoted(other)} in the model only"

    def _retrained(self) -> Iterator[str]:
        """The tensors trained against the job's plan. A site may freeze more, not train more."""
        trained = {id(self._tensors[name]) for name in self._job.correction}
        for name, tensor in self._shared.items():
            if tensor.requires_grad and id(tensor) not in trained:
                yield f"tensor {quoted(name)} has requires_grad=True, but the job does not train it"
            elif id(tensor) in trained and not can_be_trained(tensor):
                yield f"tensor {quoted(name)} is no parameter, but the job trains it"


def _same_bits(tensor: torch.Tensor, sent: torch.Tensor) -> bool:
    if (tensor.shape, tensor.dtype) != (sent.shape, sent.dtype):
        return False
    ours, theirs = (t.detach().cpu().contiguous().view(-1) for t in (tensor, sent))
    return not ours.numel() or torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
