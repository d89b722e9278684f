"""Which optimizers a training block can take."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fedscaffold._contract.checks import listed
from fedscaffold.errors import InvalidRequest

TRAINER_CALLS = "fedscaffold.lightning.fit or fedscaffold.transformers.train"

_REFUSED = {
    torch.optim.LBFGS: "its line search compares losses, which do not hold the correction",
    torch.optim.SparseAdam: "the correction is dense; use Adam, which then gets dense gradients",
}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_optimizers(optimizers: Sequence[Any], trainable: Mapping[str, torch.Tensor]) -> None:
    if not optimizers:
        raise InvalidRequest("train needs at least one optimizer")
    holders = Counter[int]()
    for optimizer in optimizers:
        _check_kind(optimizer)
        ids = [id(parameter) for parameter in parameters_of(optimizer)]
        if len(set(ids)) < len(ids):
            raise InvalidRequest(
                "the optimizer holds a parameter twice, and would correct it twice"
            )
        holders.update(ids)
    if missing := [n for n, p in trainable.items() if p.requires_grad and not holders[id(p)]]:
        raise InvalidRequest(
            f"the job trains {listed(missing)}, which the optimizer does not hold; "
            "give train a list of all the optimizers, or set requires_grad=False there"
        )
    if shared := [name for name, p in trainable.items() if holders[id(p)] > 1]:
        raise InvalidRequest(
            f"two optimizers hold {listed(shared)}, and each would add the correction; "
            "give each shared parameter to one optimizer"
        )


def _check_kind(optimizer: object) -> None:
    kind = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InvalidRequest(
            f"optimizer must be a torch.optim.Optimizer or a list of them, not a {kind}"
        )
    if "_optimizer_step_pre_hooks" not in vars(optimizer):
        raise InvalidRequest(
            f"{kind} takes no step hooks; if a trainer made it, let {TRAINER_CALLS} run the "
            "rounds, and otherwise pass the optimizer that it wraps"
        )
    for refused, reason in _REFUSED.items():
        if isinstance(optimizer, refused):
            raise InvalidRequest(f"{kind} cannot run SCAFFOLD: {reason}")
