"""How an evaluation tells of a site's own normalisation statistics, such as BatchNorm's.

An evaluation's loss and metrics are those of the job's model, whose statistics are the sites' mean.
The scores of the same weights with the site's own statistics are further metrics, under a prefix.
"""

from collections.abc import Iterable, Mapping

from fedscaffold._contract.checks import listed

PREFIX = "own_statistics/"
OWN_LOSS = f"{PREFIX}loss"

# The least gap keeps two losses that are both nearly zero from counting as far apart.
_SHARE_OF_LOSS, _LEAST_GAP = 0.5, 0.01


def shared_are_much_worse(loss: float, metrics: Mapping[str, float]) -> bool:
    """Whether one site's evaluation has a far lower loss with that site's own statistics."""
    own = metrics.get(OWN_LOSS, loss)
    return loss - own > max(_SHARE_OF_LOSS * abs(own), _LEAST_GAP)


def remedy(names: Iterable[str]) -> str:
    """A remark for a job's status, about the sites for which `shared_are_much_worse`."""
    return (
        f"the job's averaged normalisation statistics score much worse at {listed(names)} than "
        "the site's own, so load the model there with the state_dir that the site trained with, "
        "or else run torch.optim.swa_utils.update_bn(loader, model) on the site's data"
    )
