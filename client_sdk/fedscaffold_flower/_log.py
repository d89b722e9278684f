"""A child of Flower's logger, so that the lines show up in `flwr run --stream`."""

import logging

log = logging.getLogger("flwr.fedscaffold")
