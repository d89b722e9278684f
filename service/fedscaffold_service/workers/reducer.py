"""Runs a reduction's blocks on Dask workers, with the same result to the bit."""

import asyncio
import logging
import math
import pickle
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any

import distributed

from fedscaffold import __version__
from fedscaffold._contract.address import Address
from fedscaffold.errors import InvalidRequest, ServiceUnavailable
from fedscaffold_service.rules.closing import Reduced
from fedscaffold_service.store.blobs import frame_bytes
from fedscaffold_service.store.cluster import timing
from fedscaffold_service.store.cluster.blobs import BucketBlobs, try_to_abort
from fedscaffold_service.store.leases import Lease
from fedscaffold_service.tensors.reducer import Reducer
from fedscaffold_service.tensors.reduction import Reduction
from fedscaffold_service.workers.tasks import (
    Cuts,
    Output,
    Task,
    WorkerInput,
    WrittenParts,
    checked_input,
    cuts_of,
    reduce_blocks,
    tasks_of,
)

_CONNECT_SECONDS = 5

_log = logging.getLogger("fedscaffold.service")


class DaskReducer:
    """Reduces on Dask, which reruns a dead worker's tasks. If Dask fails, `fallback` does it."""

    def __init__(self, address: str, fallback: Reducer) -> None:
        scheme, _, place = address.strip().rpartition("://")
        if scheme not in ("", "tcp", "tls"):
            raise InvalidRequest(f"--dask must be HOST:PORT or tls://HOST:PORT, not {address!r}")
        try:
            self._address = f"{scheme or 'tcp'}://{Address.parse(place.rstrip('/'))}"
        except InvalidRequest as error:
            raise InvalidRequest(f"--dask: {error}") from None
        self._fallback = fallback
        self._lock = threading.Lock()
        self._client: Any = None
        self._retry_at = -math.inf

    def __call__(self, reduction: Reduction, lease: Lease, stopping: threading.Event) -> Reduced:
        if reduction.count and time.monotonic() >= self._retry_at:
            try:
                return self._reduce(reduction, lease, stopping)
            except Exception as error:
                if stopping.is_set():
                    raise
                # Even a damaged blob is judged here, as a worker may be looking in the wrong place.
                _log.warning(
                    "Dask at %s failed, so this replica closes the round itself: %s: %s",
                    *(self._address, type(error).__name__, error),
                )
                self._retry_at = time.monotonic() + timing.FROZEN_AFTER
        return self._fallback(reduction, lease, stopping)

    def close(self) -> None:
        if self._client is not None:
            with suppress(OSError):
                self._client.close(timeout=_CONNECT_SECONDS)

    def _reduce(self, reduction: Reduction, lease: Lease, stopping: threading.Event) -> Reduced:
        client, blobs = self._connected(), reduction.stored.blobs
        assert isinstance(blobs, BucketBlobs)
        bucket, cuts = blobs.bucket, _cuts(reduction)
        tasks = tasks_of(cuts)
        with ExitStack() as on_failure:
            outputs = {}
            for name, cut in cuts.items():
                upload = bucket.begin(lease.new_blob().key)
                on_failure.callback(try_to_abort, bucket, upload)
                outputs[name] = Output(upload, cut)
            written = _run(client, WorkerInput(reduction, bucket, outputs), tasks, stopping)
            for name, output in outputs.items():
                tags = (tag for task in written for tag in task.tags.get(name, ()))
                bucket.complete(output.upload, tags)
            on_failure.pop_all()
        by_block = {n: each for task in written for n, each in task.squared_drifts.items()}
        drifts = reduction.drifts(by_block[number] for number in sorted(by_block))
        return Reduced({name: output.upload.key for name, output in outputs.items()}, drifts)

    def _connected(self) -> Any:
        with self._lock:
            if self._client is None or self._client.status != "running":
                self.close()
                self._client = None
                self._client = distributed.Client(  # type: ignore[no-untyped-call]
                    self._address, timeout=_CONNECT_SECONDS, set_as_default=False
                )
            return self._client


def _cuts(reduction: Reduction) -> dict[str, Cuts]:
    """The cuts of each output that covers any block."""
    sizes = {
        array.name: [
            frame_bytes(block.dtype_in(array.extent), block.size_in(array.extent))
            * (array.extent in block.offsets)
            for block in reduction.blocks
        ]
        for array in reduction.outputs
    }
    return cuts_of({name: each for name, each in sizes.items() if any(each)})


def _run(
    client: Any, given: WorkerInput, tasks: Sequence[Task], stopping: threading.Event
) -> list[WrittenParts]:
    # A task, since scattered data would be lost with its worker.
    pickled = pickle.dumps(given)
    shared = client.submit(checked_input, __version__, pickled, pure=False)
    futures = [client.submit(reduce_blocks, shared, task, pure=False) for task in tasks]
    try:
        return _results(client, futures, stopping)
    finally:
        for future in [shared, *futures]:
            future.release()


def _results(client: Any, futures: list[Any], stopping: threading.Event) -> list[WrittenParts]:
    # Dask's own timeouts cancel a fetch that all of a client's callers share, and a client whose
    # fetch was cancelled before it began never fetches again.
    fetching: Future[list[WrittenParts]] = asyncio.run_coroutine_threadsafe(
        client.gather(futures, asynchronous=True), client.loop.asyncio_loop
    )
    had_workers_at = time.monotonic()
    while not stopping.is_set():
        if wait([fetching], timing.POLL).done:
            return fetching.result()
        with suppress(TimeoutError):
            if client.nthreads(callback_timeout=_CONNECT_SECONDS):
                had_workers_at = time.monotonic()
        if time.monotonic() - had_workers_at > timing.FROZEN_AFTER:
            raise ServiceUnavailable(f"it has had no worker for {timing.FROZEN_AFTER:g} s")
    raise ServiceUnavailable("the service is stopping")
