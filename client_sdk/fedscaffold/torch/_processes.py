"""The processes that train one site's model together. The first one talks to the service."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from fedscaffold._contract.manifest import Tensors
from fedscaffold.errors import FedScaffoldError, WrongState

Result = TypeVar("Result")

# The others wait for as long as the first waits for a round. Gloo still reports a process that
# has died at once, since its connections close.
_WAIT_FOR_FIRST = timedelta(days=365)
_WAIT_FOR_OTHERS = timedelta(minutes=30)


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Processes:
    """A site's processes, which must all make the same calls in order. One alone sends nothing."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self.rank = 0 if count == 1 else dist.get_rank()
        self.is_first = self.rank == 0
        self._group: Any = None
        if count > 1:
            self._group = dist.new_group(backend="gloo", timeout=_WAIT_FOR_FIRST)

    def meet(self, place: str, value: Result) -> list[Result]:
        """Everyone's `value`. All raise if one has arrived at another place."""
        if self.count == 1:
            return [value]
        dist.monitored_barrier(self._group, _WAIT_FOR_OTHERS)
        arrived: list[Any] = [None] * self.count
        dist.all_gather_object(arrived, (place, value), self._group)
        for rank, (theirs, _) in enumerate(arrived):
            if theirs != place:
                raise WrongState(
                    f"this process is at {place}, but process {rank} is at {theirs}; "
                    "every process must train each round to its end"
                )
        return [value for _, value in arrived]

    def from_first(self, work: Callable[[], Result]) -> Result:
        """Only the first process runs `work`. All get its result, or an error if it fails."""
        if not self.is_first:
            return self.receive()  # type: ignore[no-any-return]
        try:
            result = work()
        except Exception as error:
            self.send_failure(error)
            raise
        self.send(result)
        return result

    def send(self, value: object) -> None:
        if self.count > 1:
            dist.broadcast_object_list([value], 0, self._group)

    def send_failure(self, error: Exception) -> None:
        if not isinstance(error, FedScaffoldError):
            error = WrongState(f"the site's first process failed with {type(error).__name__}")
        self.send(error)

    def receive(self) -> Any:
        box: list[Any] = [None]
        dist.broadcast_object_list(box, 0, self._group)
        if isinstance(box[0], FedScaffoldError):
            raise box[0]
        return box[0]

    def share_arrays(self, arrays: Tensors) -> Tensors:
        """The first process's `arrays`, sent one at a time so that none is copied whole."""
        specs = self.from_first(lambda: [(n, a.shape, a.dtype) for n, a in arrays.items()])
        if not self.is_first:
            arrays = {name: np.empty(shape, dtype) for name, shape, dtype in specs}
        for array in arrays.values() if self.count > 1 else ():
            if array.size:
                memory = np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
                dist.broadcast(torch.from_numpy(memory), 0, self._group)
        return arrays
