"""Runs a job's rounds with Hugging Face's `Trainer`. docs/transformers.md is the guide."""

from fedscaffold._contract.checks import needs_extra

with needs_extra("transformers"):
    import transformers  # noqa: F401, I001
    import accelerate  # noqa: F401

from fedscaffold.transformers._train import train

__all__ = ["train"]
