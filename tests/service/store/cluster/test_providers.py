"""What one provider or one kind of bucket demands, and another does not."""

import os
import pickle
import ssl
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from fedscaffold.errors import StorageError
from fedscaffold_service.store.blobs import framed
from fedscaffold_service.store.cluster.blobs import BucketBlobs
from fedscaffold_service.store.cluster.bucket import Bucket
from fedscaffold_service.store.cluster.s3_client import client_for
from fedscaffold_service.store.cluster.store import open_cluster
from fedscaffold_service.store.cluster.trial import checked_bucket
from fedscaffold_service.tensors.reduction import ReducedBlock
from fedscaffold_service.workers.tasks import Output, WorkerInput, cuts_of, reduce_blocks, tasks_of
from tests.support.picky_s3 import PickyS3, serving_s3
from tests.support.waiting import eventually

KEY, OTHER_KEY = "a" * 32, "b" * 32
MIB = 1 << 20


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, serving_s3(PickyS3(), patch) as server:
        server.bucket = Bucket.parse("s3://bucket/prefix")
        yield server


@pytest.fixture
def s3(server):
    server.reset()
    return server


def write(bucket, key, pieces):
    writer = BucketBlobs(bucket).create(key)
    for piece in pieces:
        writer.write([piece])
    writer.commit()


@pytest.mark.parametrize("versioned", [False, True])
def test_nothing_of_a_deleted_blob_or_of_the_trial_stays(s3, versioned, caplog):
    s3.versioned = versioned
    bucket = checked_bucket(s3.bucket)
    for key in (KEY, KEY, OTHER_KEY):
        bucket.put(key, b"an update")
    bucket.delete([KEY])
    assert (list(s3.objects), s3.uploads, caplog.text) == ([f"prefix/{OTHER_KEY}"], {}, "")


def test_versioning_that_is_turned_on_later_keeps_no_deleted_blob(s3):
    blobs = BucketBlobs(checked_bucket(s3.bucket))
    s3.versioned = True
    for key in (KEY, OTHER_KEY):
        blobs.bucket.put(key, b"an update")
        blobs.delete(key)
        assert s3.objects == {}


def test_versions_that_must_stay_are_reported_once(s3, caplog):
    blobs = BucketBlobs(checked_bucket(s3.bucket))
    s3.versioned = s3.locked = True
    for key in (KEY, OTHER_KEY):
        blobs.bucket.put(key, b"an update")
        blobs.delete(key)
    assert (blobs.keys(), caplog.text.count("keeps old versions")) == ([], 1)


@pytest.mark.parametrize("obstacle", ["ListBucketVersions", "DeleteObjectVersion", "Object Lock"])
def test_a_bucket_whose_versions_must_stay_works_with_a_warning(s3, obstacle, caplog):
    s3.versioned, s3.locked, s3.denied = True, obstacle == "Object Lock", {obstacle}
    bucket = checked_bucket(s3.bucket)
    assert obstacle in caplog.text
    write(bucket, KEY, [bytes(6 * MIB)])
    assert bucket.keys() == [KEY]
    bucket.delete([KEY])
    assert bucket.keys() == []


@pytest.mark.parametrize(
    "denied",
    [
        ["GetObject"],
        ["ListBucket"],
        ["DeleteObject"],
        ["ListBucketMultipartUploads", "AbortMultipartUpload"],
    ],
)
def test_the_trial_names_each_missing_permission_and_no_other(s3, denied):
    s3.denied = denied
    named = " and ".join(f"s3:{each}" for each in denied)
    with pytest.raises(StorageError, match=f"a replica needs {named} of its bucket.*AccessDenied"):
        checked_bucket(s3.bucket)


def test_replicas_that_start_together_write_no_key_twice(s3):
    s3.throttled = True
    for _ in range(2):
        checked_bucket(s3.bucket)
    assert s3.objects == {}


@pytest.mark.parametrize("sizes", [(3 * MIB, 9, 3 * MIB + 1, 6 * MIB, 7), (5 * MIB, 5 * MIB)])
def test_frames_of_any_size_are_sent_in_equal_parts(s3, sizes):
    pieces = [np.random.default_rng(size).bytes(size) for size in sizes]
    write(s3.bucket, KEY, pieces)
    assert s3.current(f"prefix/{KEY}") == b"".join(pieces)


class Mixed(SimpleNamespace):
    """A reduction of a model whose buffers add nothing to the total."""

    def reduce(self, number):
        size = (1 << 17) - 1000 * (number % 3)
        frames = {KEY: np.full(size, number, np.float32), OTHER_KEY: np.full(size, -number / 7)}
        return ReducedBlock({KEY: frames[KEY]} if number in range(4, 11) else frames)


def test_workers_write_equal_parts_though_blocks_straddle_them(s3):
    reduction, expected, sizes = Mixed(count=27), {}, {}
    for key in (KEY, OTHER_KEY):
        blob = expected[key] = bytearray()
        for frames in (reduction.reduce(number).frames for number in range(27)):
            frame = b"".join(framed(key, len(blob), frames[key])) if key in frames else b""
            blob += frame
            sizes.setdefault(key, []).append(len(frame))
    cuts = cuts_of(sizes)
    outputs = {key: Output(s3.bucket.begin(key), cut) for key, cut in cuts.items()}
    given = pickle.dumps(WorkerInput(reduction, s3.bucket, outputs))
    written = [reduce_blocks(given, task) for task in tasks_of(cuts)]
    assert len(written) == 3
    for key, output in outputs.items():
        s3.bucket.complete(output.upload, [t for each in written for t in each.tags.get(key, ())])
        assert s3.current(f"prefix/{key}") == expected[key]


def test_keys_that_are_rotated_in_the_credentials_file_are_used_at_once(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
    for key in ("old", "new"):
        path.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = secret\n")
        s3.bucket.put(KEY, b"an update")
    assert [signer.split("/")[0] for signer in s3.signers] == ["old", "new"]


def test_a_worker_gets_a_vpc_endpoint_and_its_region_from_the_replica(s3, monkeypatch):
    """No request is made."""
    url = "https://bucket.vpce-0a1b.s3.eu-west-2.vpce.amazonaws.com"
    with monkeypatch.context() as replica:
        replica.setenv("AWS_DEFAULT_REGION", "eu-west-2")
        replica.setenv("AWS_ENDPOINT_URL_S3", url)
        sent = pickle.dumps(Bucket.parse("s3://bucket"))
        replica.delenv("AWS_ENDPOINT_URL_S3")
        replica.delenv("AWS_ENDPOINT_URL", raising=False)
        assert Bucket.parse("s3://bucket").endpoint.url is None
    worker = client_for(pickle.loads(sent).endpoint).meta
    assert (worker.endpoint_url, worker.region_name) == (url, "eu-west-2")


class Garbling(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(206)
        self.send_header("Content-Length", 4)
        self.end_headers()
        self.server.faults -= 1
        if self.server.faults < 0:
            self.wfile.write(b"abcd")
        else:  # a TLS record that fails its check
            os.write(self.connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    def log_message(self, *ignored):
        pass


def test_a_tls_error_in_a_body_is_retried_and_then_counts_as_an_outage(ca, tmp_path, monkeypatch):
    server, context = (
        HTTPServer(("127.0.0.1", 0), Garbling),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    ca.issue_cert("127.0.0.1").configure_cert(context)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    ca.cert_pem.write_to_path(tmp_path / "ca.crt")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.crt"))
    with serving_s3(server, monkeypatch, "https"):
        bucket, server.faults = Bucket.parse("s3://bucket"), 3
        assert bucket.read(KEY, 0, 4) == b"abcd"
        server.faults = 4
        with pytest.raises(StorageError, match=r"cannot read from s3://bucket/.*SSL"):
            bucket.read(KEY, 0, 4)


@pytest.mark.slow
def test_a_sweep_of_a_real_versioned_bucket_also_removes_what_was_only_hidden(place, seaweed):
    s3, name = seaweed.client, {"Bucket": "versioned"}
    s3.create_bucket(**name)
    s3.put_bucket_versioning(**name, VersioningConfiguration={"Status": "Enabled"})

    def is_empty():
        listed = s3.list_object_versions(**name)
        left = [*listed.get("Versions", ()), *listed.get("DeleteMarkers", ())]
        return [each["Key"].rpartition("/")[2] for each in left] == ["database"]

    with open_cluster(place.database, "s3://versioned") as store:
        bucket = store.blobs.bucket
        for key in (KEY, OTHER_KEY):
            bucket.put(key, b"an update")
        s3.delete_object(**name, Key=bucket.prefix + KEY)
        assert not is_empty()
        store.keeper.sweep()
        eventually(is_empty)
