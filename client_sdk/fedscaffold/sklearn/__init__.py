"""scikit-learn's linear models, fitted to the sites' pooled rows. docs/tables.md is the guide."""

from fedscaffold._contract.checks import needs_extra

with needs_extra("sklearn"):
    import pandas  # noqa: F401
    import sklearn  # noqa: F401

from fedscaffold.sklearn._job import create_job, describe, fitted
from fedscaffold.sklearn._results import coefficients, save_coefficients
from fedscaffold.sklearn._training import train

__all__ = ["coefficients", "create_job", "describe", "fitted", "save_coefficients", "train"]
