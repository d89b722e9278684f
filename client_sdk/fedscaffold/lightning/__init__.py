"""Runs a job's rounds with Lightning's `Trainer`. docs/lightning.md is the guide."""

from fedscaffold._contract.checks import needs_extra

with needs_extra("lightning"):
    import lightning  # noqa: F401

from fedscaffold.lightning._fit import fit

__all__ = ["fit"]
