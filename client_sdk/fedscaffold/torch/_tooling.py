"""What the command line and the Flower bridge use of this package, beyond its public names."""

from fedscaffold.torch._arrays import to_tensor, write_state_dict
from fedscaffold.torch._model.description import describe
from fedscaffold.torch._model.names import named_tensors

__all__ = ["describe", "named_tensors", "to_tensor", "write_state_dict"]
