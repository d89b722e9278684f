"""A site's model, checked against its job and sorted by what a round does with each tensor."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from fedscaffold._contract.checks import quoted
from fedscaffold._contract.manifest import Array, Tensors, setting_differences, summarised
from fedscaffold._site.assignment import Assignment
from fedscaffold.errors import InvalidRequest
from fedscaffold.torch._arrays import to_array, to_tensor
from fedscaffold.torch._model import roles
from fedscaffold.torch._model.comparison import has_bits_of
from fedscaffold.torch._model.description import aliases, can_be_trained
from fedscaffold.torch._model.loading import layout_differences, leaving_out, put_weights
from fedscaffold.torch._model.names import ModelState, matching


class BoundModel:
    """A site's model for one round.

    Attributes:
        state: As the round found it, and after `look_again`, as the loop left it.
    """

    def __init__(self, model: torch.nn.Module, assignment: Assignment) -> None:
        self.state = state = ModelState(model)
        stays = matching(state.tensors, assignment.local).difference(assignment.weights)
        moving = assignment.weights.keys() - assignment.frozen
        own = roles.of_site(state, {*state.job_names.values(), *assignment.frozen}) - moving - stays
        self._tensors, weights = leaving_out(own, state, assignment.weights, assignment.local)
        self._job = assignment = replace(assignment, weights=weights)
        tensors = self._tensors
        self.local = {name: tensor for name, tensor in tensors.items() if name in stays}
        self._shared = {name: tensor for name, tensor in tensors.items() if name not in stays}
        problems = self._layout_differences() or [*self._tie_differences(), *self._retrained()]
        if problems := problems or setting_differences(assignment.settings, roles.settings(state)):
            raise InvalidRequest(f"the model does not match the job: {summarised(problems)}")
        self.trainable = {name: tensors[name] for name in assignment.correction}
        self._uploaded = [n for n in weights if n in moving and n not in assignment.tied]
        self.buffers = [name for name in self._uploaded if name not in self.trainable]
        self._loss_weights = {
            name: to_array(state.tensors[name]).copy()
            for name in own & state.tensors.keys()
            if not roles.is_metric(state.layers.get(roles.prefix_of(name)))
        }

    def load(self) -> None:
        job = self._job
        # A frozen tensor's second name, as a language model's head, would load it in any case.
        weights = {n: a for n, a in job.weights.items() if job.tied.get(n) not in job.frozen}
        put_weights(self.state, weights, self.local, job.frozen)

    def look_again(self) -> None:
        """A module may replace a buffer, where BatchNorm changes it in place."""
        self.state = ModelState(self.state.model)

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of `names` whose bits are no longer what was loaded."""
        now, sent, frozen = self.state.tensors, self._job.weights, self._job.frozen
        return [
            name
            for name in names
            if name in sent and not has_bits_of(now[name], sent[name], is_frozen=name in frozen)
        ]

    def changed_loss_weights(self) -> list[str]:
        now = self.state.tensors
        return [n for n, a in self._loss_weights.items() if n in now and not has_bits_of(now[n], a)]

    def trained_weights(self) -> Tensors:
        now = self.state.tensors
        problems = [
            f"parameter {quoted(name)} was replaced"
            for name, parameter in self.trainable.items()
            if now.get(name) is not parameter
        ]
        problems = problems or [*self._retrained()]
        packed = roles.quantized(self.state)
        problems += [
            f"tensor {quoted(name)} is frozen in the job, but has changed"
            for name in self.changed(sorted(self._job.frozen))
            if not (name in packed and _is_cast_of(now[name], self._job.weights[name]))
        ]
        if problems:
            raise InvalidRequest(f"the model changed during the round: {summarised(problems)}")
        return {name: to_array(now[name]) for name in self._uploaded}

    def _layout_differences(self) -> list[str]:
        job = self._job
        unsent = {*job.frozen, *job.tied}.difference(job.weights)
        sent = {name: tensor for name, tensor in self._shared.items() if name not in unsent}
        return layout_differences(self.state, sent, job.weights, casts=False)

    def _tie_differences(self) -> Iterator[str]:
        job, tied = self._job, aliases(self.state, self._shared.keys())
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


def _is_cast_of(tensor: torch.Tensor, array: Array) -> bool:
    """A quantized layer casts its bias to the dtype of each input, and perhaps back."""
    ours, sent = tensor.detach().cpu(), to_tensor(array)
    return ours.is_floating_point() and any(
        torch.equal(ours, sent.to(dtype).to(ours.dtype))
        for dtype in (ours.dtype, torch.bfloat16, torch.float16)
    )
