"""How a site's contributions travel. Each folder is the site's half of one way of doing it."""

from typing import Any

from fedscaffold._contract.manifest import Manifest
from fedscaffold._site.aggregation.clear import Clear
from fedscaffold._site.aggregation.interface import Aggregation, Enrollment
from fedscaffold._site.aggregation.masked import Masked
from fedscaffold._transport.connection import Connection
from fedscaffold._transport.lanes import Link


def aggregation_of(
    connection: Connection, link: Link, manifest: Manifest, enrollment: Enrollment | None
) -> Aggregation[Any]:
    """The one that the service chose. The Flower bridge, which enrolls no site, has no masks."""
    if enrollment and enrollment.reply.secure_aggregation:
        return Masked(connection, link, manifest, enrollment)
    return Clear(connection, link, manifest)
