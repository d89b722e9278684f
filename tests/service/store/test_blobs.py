import pickle
import uuid

import numpy as np
import pytest

from fedscaffold.errors import CorruptData
from fedscaffold_service.store.blobs import FrameWriter, frame_bytes, read_frame


def write(store, *pieces):
    writer = store.blobs.create(key := uuid.uuid4().hex)
    for piece in pieces:
        writer.write([piece[:3], memoryview(piece)[3:]])
    writer.commit()
    writer.abandon()
    return key


def test_a_blob_reads_back_by_range_and_runs_short_at_its_end(store):
    key = write(store, b"0123456789", b"abcdef")
    for_workers = [pickle.loads(pickle.dumps(store.blobs))] if store.blobs.is_remote else []
    for blobs in (*for_workers, store.blobs):
        spans = [(99, 1), (16, 4), (14, 10), (8, 4), (0, 16)]
        read = [blobs.read(key, *span) for span in spans]
        assert read == [b"", b"", b"ef", b"89ab", b"0123456789abcdef"]


@pytest.mark.parametrize("mebibytes", [5, 12])
def test_a_large_blob_reads_back_whole(store, mebibytes):
    pieces = [np.random.default_rng(n).bytes(1 << 20) for n in range(mebibytes)]
    key = write(store, *pieces)
    assert [store.blobs.read(key, n << 20, 1 << 20) for n in range(mebibytes)] == pieces
    assert store.blobs.read(key, mebibytes << 20, 1) == b""


def test_a_deleted_blob_is_missing_and_may_be_deleted_again(store):
    kept, deleted = write(store, b"kept"), write(store, b"deleted")
    assert store.blobs.read(deleted, 0, 7) == b"deleted"
    for _ in range(2):
        store.blobs.delete(deleted)
    assert list(store.blobs.keys()) == [kept]
    with pytest.raises(CorruptData, match=f"{deleted} is missing"):
        store.blobs.read(deleted, 0, 7)


def test_a_frame_fails_its_checksum_under_another_key_or_at_another_offset(store):
    values = np.arange(4.0)
    writer, size = FrameWriter(store.blobs, uuid.uuid4().hex), frame_bytes(values.dtype, 4)
    writer.append(values)
    writer.append(values + 1)
    key = writer.commit()
    assert read_frame(store.blobs, key, size, values.dtype, 4).tolist() == [1, 2, 3, 4]
    copy = write(store, store.blobs.read(key, 0, 2 * size))
    for place in ((copy, 0), (key, 8), (key, 2 * size)):
        with pytest.raises(CorruptData, match="checksum"):
            read_frame(store.blobs, *place, values.dtype, 4)
