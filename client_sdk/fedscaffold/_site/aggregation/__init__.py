"""How a site's contributions travel. Each folder is the site's half of one way of doing it."""

from typing import Any

from fedscaffold._contract.manifest import Manifest
from fedscaffold._site.aggregation.clear import Clear
from fedscaffold._site.aggregation.interface import Aggregation


def aggregation_of(manifest: Manifest) -> Aggregation[Any]:
    """The aggregation of a job, for one site. It must match the one that the service chooses."""
    return Clear(manifest)
