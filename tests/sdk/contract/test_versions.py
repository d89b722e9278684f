"""Meeting a newer or an older release."""

import numpy as np
import pytest

from fedscaffold import Client, Coordinator, FedScaffoldError, InvalidOption, WrongState
from fedscaffold._coordinator import coordinator as coordinator_module
from fedscaffold._coordinator import job as job_module
from fedscaffold.v1.coordinator_pb2 import JobOptions
from fedscaffold_service.rpc import aggregation, replies

WEIGHTS = {"w": np.zeros(3)}
FIELD_999 = b"\xb8\x3e\x01"


def test_the_service_refuses_an_option_that_it_does_not_know(coordinator, job_name, monkeypatch):
    job = coordinator.create_job(job_name, WEIGHTS)
    newer = JobOptions.FromString(JobOptions(rounds=5).SerializeToString() + FIELD_999)
    for module in (coordinator_module, job_module):
        monkeypatch.setattr(module, "options_to_proto", lambda values: newer)
    with pytest.raises(InvalidOption, match="field 999 of JobOptions"):
        coordinator.create_job(f"{job_name}-2", WEIGHTS)
    with pytest.raises(InvalidOption, match="field 999 of JobOptions"):
        job.configure(rounds=5)
    assert job.status().options.rounds is None
    assert f"{job_name}-2" not in [each.name for each in coordinator.jobs()]


def test_a_status_with_newer_options_and_values_is_read(coordinator, job_name, monkeypatch, caplog):
    coordinator.create_job(job_name, WEIGHTS, rounds=7)
    job_status = replies.job_status

    def newer(status, caller):
        message = job_status(status, caller)
        message.state, message.options.algorithm = "paused", "mime"
        message.options.keep_models = 10**6
        message.options.MergeFromString(FIELD_999)
        return message

    monkeypatch.setattr(replies, "job_status", newer)
    status = coordinator.job(job_name).status()
    assert (status.state, status.options.algorithm) == ("paused", "mime")
    assert (status.options.rounds, status.options.keep_models) == (7, 10**6)
    assert "only a newer fedscaffold can show" in caplog.text


def test_an_older_service_is_refused_before_it_is_asked_for_anything(
    service, coordinator, job_name, monkeypatch
):
    job = coordinator.create_job(job_name, WEIGHTS)
    monkeypatch.setattr(aggregation, "PROTOCOL", aggregation.PROTOCOL - 1)
    older = pytest.raises(WrongState, match="older than this SDK; have its operator upgrade")
    with older:
        Client(service.address, job=job_name, name="a")
    with Coordinator(service.address) as newer, older:
        newer.create_job(f"{job_name}-2", WEIGHTS)
    assert not job.status().members
    assert f"{job_name}-2" not in [each.name for each in coordinator.jobs()]


def test_a_newer_service_is_used(service, coordinator, job_name, monkeypatch):
    job = coordinator.create_job(job_name, WEIGHTS)
    monkeypatch.setattr(aggregation, "PROTOCOL", aggregation.PROTOCOL + 1)
    Client(service.address, job=job_name, name="a").close()
    assert list(job.status().members) == ["a"]


def test_a_task_of_a_newer_kind_stops_the_site(service, coordinator, job_name, monkeypatch):
    coordinator.create_job(job_name, WEIGHTS, min_clients=1)
    round_header = replies.round_header

    def newer(work):
        header = round_header(work)
        header.task = 99
        return header

    monkeypatch.setattr(replies, "round_header", newer)
    site = Client(service.address, job=job_name, name="a")
    with site, pytest.raises(FedScaffoldError, match="task of a newer kind"):
        site.fetch_round(30)
