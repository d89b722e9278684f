import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedscaffold.errors import StorageError
from fedscaffold_service.store.embedded.files import FileBlobs

KEY = "0" * 32
LARGE = bytes(5 << 20)


@pytest.fixture
def syncer():
    with ThreadPoolExecutor(1) as thread:
        yield thread


@pytest.fixture
def writer(tmp_path, syncer):
    writer = FileBlobs(tmp_path, syncer).create(KEY)
    yield writer
    writer.abandon()


@pytest.mark.parametrize("sizes", [[1], [9, 70_000], [300_000, 300_000, 5], [1 << 20, 3, 5 << 20]])
def test_a_blob_holds_its_pieces_in_order_whatever_their_sizes(tmp_path, writer, sizes):
    pieces = list(map(np.random.default_rng(0).bytes, sizes))
    for piece in pieces:
        writer.write([memoryview(piece)[:-1], piece[-1:]])
    writer.commit()
    writer.abandon()
    assert (tmp_path / KEY).read_bytes() == b"".join(pieces)


@pytest.mark.parametrize(
    "go_on", [lambda w: w.commit(), lambda w: w.write([LARGE])], ids=["commit", "write"]
)
def test_a_failed_early_sync_fails_the_blob_though_later_ones_pass(
    writer, syncer, monkeypatch, go_on
):
    def fail(descriptor):
        monkeypatch.undo()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr("fedscaffold_service.store.embedded.files.sync_file", fail)
    writer.write([LARGE])
    syncer.submit(int).result()
    with pytest.raises(StorageError, match=r"cannot sync .* Input/output error"):
        go_on(writer)


def test_a_commit_does_not_wait_behind_the_early_syncs_of_other_blobs(tmp_path, writer, syncer):
    committed = threading.Event()
    other = syncer.submit(committed.wait, 10)
    writer.write([LARGE])
    writer.commit()
    committed.set()
    assert other.result()
    assert (tmp_path / KEY).read_bytes() == LARGE
