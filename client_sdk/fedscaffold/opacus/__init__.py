"""A privacy budget for sites that train with Opacus. docs/privacy.md is the guide."""

from fedscaffold._contract.checks import needs_extra

with needs_extra("opacus"):
    import opacus  # noqa: F401

from fedscaffold.opacus import _batches  # noqa: F401 - before any loader draws
from fedscaffold.opacus._budget import Budget

__all__ = ["Budget"]
