"""Jobs and blobs, made straight in a store."""

import uuid

import numpy as np

from fedscaffold._contract.manifest import FLOAT64, Manifest, TensorSpec
from fedscaffold_service.limits import Limits
from fedscaffold_service.rules.records import JobRecord, KeptModel, Member
from fedscaffold_service.rules.state import JobState
from fedscaffold_service.store.blobs import read_frame

MANIFEST = Manifest((TensorSpec(name="w", dtype=FLOAT64, shape=(3,), kind="trainable"),))
VALUES = np.array([1.0, -2.0, 3.5])


def new_state(name="job", model=None):
    record = JobRecord(name, uuid.uuid4().hex, "", 0.0, {}, "{}", None, None)
    state = JobState(record)
    state.models.put(0, KeptModel(0, model))
    return state


def add_job(store, name="job", *, with_model=False, **limits):
    with store.keeper.lease() as lease:
        model = write_blob(lease) if with_model else None
        store.add_job(new_state(name, model), MANIFEST, Limits(**limits))
    return store.open_job(name)


def add_member(state, name, **fields):
    state.members.put(name, Member(name, "enrolled", **fields))


def write_blob(lease):
    writer = lease.new_blob()
    writer.append(VALUES)
    return writer.commit()


def read_blob(store, key):
    return read_frame(store.blobs, key, 0, FLOAT64, VALUES.size).tolist()


def contents(job):
    with job.rows.transaction() as state:
        return state.record, *map(dict, state.tables)
