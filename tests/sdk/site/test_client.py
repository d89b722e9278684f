"""What a site's loop does on its own."""

import logging
import math
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedscaffold import (
    Client,
    Coordinator,
    Evaluation,
    InvalidRequest,
    InvalidUpdate,
    JobNotFound,
    MemberDisplaced,
    WrongState,
)
from tests.support.federation import descending, filled
from tests.support.puppet import Puppet, open_channel
from tests.support.waiting import eventually


def only_participant(sites):
    sites.job.abort_round()
    (each,) = sites.job.history(discarded=True)[-1].participants.values()
    return each.outcome, each.reason


def test_moving_on_without_submitting_reports_a_failure(federate):
    sites = federate().join("a")
    sites.job.open_round()
    sites.fetch("a")
    with pytest.raises(TimeoutError):
        sites["a"].fetch_round(timeout=0)
    assert only_participant(sites) == ("failed", "the site moved on without submitting")


def test_an_exception_reports_a_failure_without_its_message(federate):
    sites = federate().join("a")
    sites.job.open_round()
    sites.fetch("a")
    with pytest.raises(KeyError), sites["a"]:
        raise KeyError("a patient's name")
    assert only_participant(sites) == ("failed", "KeyError")


@pytest.mark.parametrize("compression", [None, "int8"])
def test_the_loop_frees_a_correction_when_the_next_comes(
    service, coordinator, job_name, compression
):
    coordinator.create_job(job_name, {"w": [0.0]}, rounds=2, min_clients=1)
    with Client(service.address, job=job_name, name="a", compression=compression) as client:
        rounds = client.rounds()
        first = next(rounds)
        correction = weakref.ref(first.correction["w"])
        first.submit(first.weights, lr_sum=1)
        last = next(rounds)
        assert correction() is None
        with pytest.raises(WrongState, match="round 1 let go of its correction"):
            _ = first.correction
        assert first.submit(first.weights, lr_sum=1).status == "duplicate"
        last.submit(last.weights, lr_sum=1)
        assert (list(rounds), last.correction["w"]) == ([], 0)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"weights": filled(0), "metrics": {"labels": ["Jane Doe"]}}, "InvalidUpdate"),
        ({"weights": filled(math.nan)}, "InvalidUpdate: tensor 'w' holds NaN or infinity"),
    ],
)
def test_only_the_services_own_message_is_reported_to_it(federate, mistake, reason):
    sites = federate().join("a")
    sites.job.open_round()
    with pytest.raises(InvalidUpdate), sites["a"]:
        sites.fetch("a").submit(**mistake, lr_sum=1)
    assert only_participant(sites) == ("failed", reason)


def test_a_spent_iterator_in_evaluate_does_not_pass_for_the_jobs_end(federate):
    sites = federate(manual=False, min_clients=1)
    with pytest.raises(RuntimeError, match="evaluate raised StopIteration"):
        list(sites["a"].rounds(evaluate=lambda weights: next(iter(()))))


def test_a_client_that_was_dropped_or_whose_loop_ended_goes_absent(federate, service):
    sites = federate(manual=False, min_clients=1, rounds=1, presence_timeout=0.4)
    sites.answer("ended")
    assert sites.fetch("ended") is None
    Client(service.address, job=sites.job.name, name="dropped")
    eventually(lambda: [m.present for m in sites.job.status().members.values()] == [False] * 2)


def test_a_local_tensor_cannot_be_in_the_job(coordinator, job_name):
    with pytest.raises(InvalidRequest, match=r"'head\.w' cannot be both local and in the job"):
        coordinator.create_job(job_name, {"w": [0.0], "head.w": [0.0]}, local=["head.*"])


@pytest.mark.parametrize("settings", [{"alpha": 16}, ["alpha"]])
def test_settings_must_be_texts(coordinator, job_name, settings):
    with pytest.raises(InvalidRequest, match="settings must map names to texts"):
        coordinator.create_job(job_name, {"w": [0.0]}, settings=settings)


def test_a_token_given_for_an_invitation_is_not_quoted():
    with pytest.raises(InvalidRequest, match=r"^give the path of the invitation, not a token$"):
        Client.from_file("fedscaffold-site.am9i.YQ." + "x" * 43)


def test_leaving_ends_the_loop_and_retires_the_member(federate):
    sites = federate(manual=False, min_clients=1)
    numbers = [(round.number, sites["a"].leave())[0] for round in sites["a"].rounds()]
    assert (numbers, sites.job.status().members["a"].state) == ([1], "retired")


def test_a_stale_update_and_an_undefined_metric_are_logged_not_raised(federate, caplog):
    sites = federate().join("a")
    sites.job.open_round()
    round = sites.fetch("a")
    sites.job.abort_round()
    with caplog.at_level(logging.WARNING, "fedscaffold"):
        assert round.submit(filled(1), lr_sum=1, metrics={"auc": float("nan")}).status == "stale"
    assert "round 1 ended without this update" in caplog.text
    assert "'auc' is nan" in caplog.text


def test_an_unknown_job_is_named(service):
    with pytest.raises(JobNotFound, match="no job 'digts'"):
        Client(service.address, job="digts", name="a")


@pytest.mark.parametrize("name", ["", " a", "a\n", "a\x1b[0m", None, 3])
def test_a_name_that_could_mislead_is_refused(service, name):
    with pytest.raises(InvalidRequest, match="member name"):
        Client(service.address, job="job", name=name)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("localhost", "not HOST:PORT"),
        ("http://localhost:1", "leave out the scheme"),
        ("localhost:70000", "between 1 and 65535"),
        ("::1:5", "not HOST:PORT"),
    ],
)
def test_a_bad_address_is_refused_at_once(address, message):
    with pytest.raises(InvalidRequest, match=message):
        Coordinator(address)


def test_a_script_that_closes_nothing_still_exits_cleanly():
    script = """
import fedscaffold, fedscaffold_service
service = fedscaffold_service.LocalService()
fedscaffold.Coordinator(service.address).create_job("job", {"w": [1.0]}, min_clients=1)
print(fedscaffold.Client(service.address, job="job", name="a").fetch_round().number)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "1\n", "")


@pytest.mark.parametrize(
    ("loss", "examples", "why"),
    [
        (None, 0, "no examples"),
        (1.0, 0, "no examples"),
        (np.nan, 5, "is nan"),
        (np.inf, 5, "is inf"),
    ],
)
def test_an_undefined_evaluation_is_left_out_and_the_site_trains(
    federate, caplog, loss, examples, why
):
    sites = federate(manual=False, rounds=2, min_clients=1)
    for round in sites["a"].rounds(evaluate=lambda _: Evaluation(loss=loss, examples=examples)):
        descending(np.ones_like)(round)
    assert (sites.job.wait(timeout=30).model, sites.job.evaluations()) == (2, [])
    assert caplog.text.count(why) == 3


def test_a_newer_process_displaces_the_older_one_of_its_name(federate, service):
    sites = federate()
    older = sites.invite("a")
    with Client(service.address, job=sites.job.name, name="a") as newer:
        for call in (lambda: older.submit(filled(1), lr_sum=1), sites["a"].leave):
            with pytest.raises(MemberDisplaced, match=r"another process has joined .* as 'a'"):
                call()
        newer.fetch_round().submit(filled(2), lr_sum=1)
    sites.job.close_round()
    assert sites.job.weights()["w"].tolist() == [2, 2, 2]


def test_a_displaced_process_that_waits_for_a_round_is_woken(federate, service):
    sites = federate().join("a")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sites["a"].fetch_round, 20)
        with Client(service.address, job=sites.job.name, name="a"), pytest.raises(MemberDisplaced):
            waiting.result(timeout=15)


def test_a_client_that_names_no_process_neither_displaces_nor_is_displaced(federate, service):
    sites = federate()
    with open_channel(service.address) as channel:
        puppet = Puppet(channel, sites.job.name, "a").enroll()
        round = sites.invite("a")
        assert puppet.enroll().fetch().task == "train"
    assert round.submit(filled(1), lr_sum=1).status == "accepted"


def test_an_update_is_refused_until_a_correction_that_is_not_zero_has_been_read(federate):
    sites = federate()
    sites.run_round({n: lambda r, y=y: r.submit(filled(y), lr_sum=1) for y, n in enumerate("ab")})
    round = sites.invite("a")
    with pytest.raises(InvalidUpdate, match=r"without reading round\.correction"):
        round.submit(filled(1), lr_sum=1)
    assert sites.job.status().submitted == 0
    assert descending(np.ones_like)(round).status == "accepted"
