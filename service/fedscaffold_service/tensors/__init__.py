"""Tensors on their way in, on their way out and in the reduction, one block at a time."""
