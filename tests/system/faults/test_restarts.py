"""The state directory across the end of a service."""

import sqlite3
import threading
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedscaffold import Coordinator, ServiceUnavailable, StorageError
from fedscaffold_service import LocalService
from testbed.service import ServiceProcess
from tests.support.federation import Federation, descending, filled, returning
from tests.support.stand_ins import dead_port
from tests.support.waiting import eventually

TRAINERS = {str(k): descending(lambda w, k=k: k * (w - k), steps=3) for k in (1, 2, 3)}


@pytest.mark.slow
def test_sites_ride_out_kills_and_the_model_is_the_same_to_the_bit(tmp_path, federate):
    def train(sites, after_update):
        sites.join(*TRAINERS)
        for number in range(3):
            for place, (name, trainer) in enumerate(TRAINERS.items()):
                trainer(sites.fetch(name))
                after_update(number, place)
        assert [sites.fetch(name) for name in TRAINERS] == [None] * 3
        return sites.job.wait(60).model, sites.job.weights()["w"].tobytes()

    def kill_in_mid_round_and_at_a_close(number, place):
        if (number, place) in [(0, 0), (1, 2)]:
            process.kill()
            restarts.append(threading.Thread(target=process.start))
            restarts[-1].start()

    options, restarts = {"manual": False, "sites": list(TRAINERS), "rounds": 3}, []
    with ServiceProcess(tmp_path / "state") as process, Coordinator(process.address) as coordinator:
        job = coordinator.create_job("job", filled(0.5), **options)
        with closing(Federation(process.address, job)) as sites:
            disturbed = train(sites, kill_in_mid_round_and_at_a_close)
        assert disturbed == train(federate(filled(0.5), **options), lambda *_: None)
        assert [summary.counted for summary in job.history()] == [list(TRAINERS)] * 3
        assert (len(restarts), process.stop()) == (2, 0)


def test_disk_holds_the_variates_the_open_round_and_the_kept_models(tmp_path):
    def blobs():
        return len(list((tmp_path / "blobs").iterdir()))

    with LocalService(tmp_path) as service, Coordinator(service.address) as coordinator:
        job = coordinator.create_job("job", filled(1), manual=True, keep_models=2)
        with closing(Federation(service.address, job)) as sites:
            for _ in range(5):
                sites.run_round(TRAINERS)
            eventually(lambda: blobs() == 3 + 1 + 2)  # the c_i, their total, and the models
            job.open_round()
            returning(2)(sites.fetch("1"))
            assert blobs() == 6 + 1  # an lr_sum update is one write
            job.abort_round()
            eventually(lambda: blobs() == 6)
        job.delete()
        eventually(lambda: blobs() == 0)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with LocalService(tmp_path) as service, Coordinator(service.address) as coordinator:
        coordinator.create_job("job", filled(7))
    with closing(sqlite3.connect(tmp_path / "state.sqlite", isolation_level=None)) as database:
        ((current,),) = database.execute("SELECT version_num FROM alembic_version")
        database.execute("UPDATE alembic_version SET version_num = '99'")
        with pytest.raises(StorageError, match=r"format version 99.*upgrade"):
            LocalService(tmp_path)
        database.execute("UPDATE alembic_version SET version_num = ?", [current])
    with LocalService(tmp_path) as service, Coordinator(service.address) as coordinator:
        assert_array_equal(coordinator.job("job").weights()["w"], np.full(3, 7))


def test_blobs_without_their_database_are_not_swept(tmp_path):
    with LocalService(tmp_path) as service, Coordinator(service.address) as coordinator:
        coordinator.create_job("job", filled(7))
    (tmp_path / "state.sqlite").unlink()
    with pytest.raises(StorageError, match="database is missing"):
        LocalService(tmp_path)
    assert len(list((tmp_path / "blobs").iterdir())) == 1


def test_a_call_gives_up_after_retry_timeout_and_names_the_address():
    with (
        dead_port() as address,
        Coordinator(address, retry_timeout=0.2) as coordinator,
        pytest.raises(ServiceUnavailable, match=address),
    ):
        coordinator.jobs()
