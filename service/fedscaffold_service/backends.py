"""The one place that chooses the store and the reducer. A cluster's are imported only if asked."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Literal

from fedscaffold._contract.checks import needs_extra
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.limits import CORES
from fedscaffold_service.machine import require_unix, started_threads
from fedscaffold_service.store.embedded import directory
from fedscaffold_service.store.interface import Store
from fedscaffold_service.tensors.reducer import ExecutorReducer, Reducer

_DIRECTORY_OPENERS = {
    "serve": directory.directory_to_serve,
    "read": directory.directory_to_read,
    "fill": directory.directory_to_fill,
}


def open_store(
    state_dir: Path,
    database: str | None = None,
    blobs: str | None = None,
    *,
    purpose: Literal["serve", "read", "fill"] = "serve",
) -> AbstractContextManager[Store]:
    """Opens a cluster's store if given one, else `state_dir`. None is migrated to be read."""
    require_unix()
    if not database and not blobs:
        return _DIRECTORY_OPENERS[purpose](state_dir)
    if not database or not blobs:
        raise InvalidRequest("--database and --blobs go together: replicas have to share both")
    with needs_extra("cluster"):
        from fedscaffold_service.store.cluster.store import open_cluster
    return open_cluster(database, blobs, prepare=purpose != "read")


@contextmanager
def open_reducer(store: Store, dask: str | None) -> Iterator[Reducer]:
    with started_threads(CORES, "fedscaffold-block") as threads:
        local = ExecutorReducer(threads, 2 * CORES)
        if not dask:
            yield local
            return
        if not store.blobs.is_remote:
            raise InvalidRequest("--dask needs --database and --blobs, for its workers to share")
        with needs_extra("cluster"):
            from fedscaffold_service.workers.reducer import DaskReducer
        with closing(DaskReducer(dask, local)) as reducer:
            yield reducer
