"""Wrote the files in `format-2`, with the packages of commit 3e7d239 on the PYTHONPATH."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from fedscaffold_service.store.schema import FORMAT_VERSION
from testbed.cluster import BUCKET, Place, Postgres, Seaweed, initdb
from testbed.service import ServiceProcess
from tests.system.compatibility.old_defaults import RECORDED, begin, go_on


def record_directory(scratch):
    state, backup = scratch / "state", RECORDED / "backup"
    with ServiceProcess(state) as service:
        begin(service.address)
        command = ["-m", "fedscaffold_service", "backup", backup, "--state-dir", state]
        subprocess.run([sys.executable, *command], check=True)
        service.stop()
        with tarfile.open(RECORDED / "state.tar.xz", "w:xz") as tar:
            for path in (state / "blobs", *state.glob("state.sqlite*")):
                tar.add(path, path.name)
        service.start()
        return go_on(service.address)


def record_cluster(scratch):
    with Postgres() as postgres, Seaweed() as seaweed:
        os.environ.update(seaweed.environment)
        place = Place(postgres.new_database(), seaweed.new_prefix())
        with ServiceProcess(scratch / "replica", *place.flags) as service:
            begin(service.address)
            service.stop()
            with tarfile.open(RECORDED / "cluster.tar.xz", "w:xz") as tar:
                tar.add(_dump(place, scratch / "database.sql"), "database.sql")
                tar.add(_download(place, seaweed.client, scratch / "bucket"), "bucket")
            service.start()
            return go_on(service.address)


def _dump(place, path):
    """Without the settings, which only the PostgreSQL that wrote them is sure to know."""
    command = [initdb().with_name("pg_dump"), "--inserts", "--no-owner", place.database]
    lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
    path.write_text("".join(e for e in lines if not e.startswith(("\\", "SET ", "SELECT ", "--"))))
    return path


def _download(place, client, folder):
    prefix = place.blobs.rpartition("/")[2]
    for each in client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]:
        path = folder / Path(each["Key"]).relative_to(prefix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(client.get_object(Bucket=BUCKET, Key=each["Key"])["Body"].read())
    return folder


if __name__ == "__main__":
    assert FORMAT_VERSION == 2, "only the code of format 2 can write these files"
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        outcome = record_directory(Path(directory))
        assert record_cluster(Path(directory)) == outcome
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in outcome.items())
    (RECORDED / "outcome.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
