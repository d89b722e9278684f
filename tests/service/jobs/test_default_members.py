"""By default a job waits for its sites, weighs them by their rows, and says who counted."""

import numpy as np
import pytest

from fedscaffold import Coordinator, Evaluation, InvalidUpdate, MemberNotFound
from fedscaffold_service import LocalService
from tests.service.rules.scenario import Scenario
from tests.support.federation import descending, filled, giving

MEANS = {"a": 30, "b": 40, "c": 50, "d": 80}


def train(sites, names, rounds=1, rows=None):
    for _ in range(rounds):
        for name in names:
            round = sites.fetch(name)
            w = round.weights["w"]
            for _ in range(5):
                w -= 0.3 * (w - MEANS[name] + round.correction["w"])
            round.submit({"w": w}, lr_sum=1.5, examples=(rows or {}).get(name))


@pytest.mark.parametrize("known_by", ["sites", "add_site", "issue_token", "enroll"])
def test_a_job_starts_only_when_every_member_that_it_knows_is_there(federate, known_by):
    sites = federate(manual=False, rounds=12, sites=MEANS if known_by == "sites" else ())
    for name in MEANS if known_by != "sites" else ():
        getattr(sites.job, known_by)(name)
    status = sites.join("a", "b").job.status()
    assert (status.state, status.waiting_for) == ("waiting", ("c", "d"))
    train(sites.join("c", "d"), MEANS, rounds=12)
    assert sites.job.wait(30).detail == "finished at model 12"
    np.testing.assert_allclose(sites.job.weights()["w"], 50, atol=1e-5)


def test_evicting_a_member_that_never_came_lets_the_job_start(federate):
    sites = federate(manual=False, rounds=1, sites=[*"abc"]).join("a", "b")
    assert "not joined yet: 'c'; `fedscaffold member evict`" in sites.job.status().detail
    sites.job.evict("c")
    train(sites, "ab")
    assert sites.job.wait(30).detail == "finished at model 1; of its 1 round, it counted 'c' in 0"


def test_a_job_of_one_named_site_waits_for_a_second():
    job = Scenario("a", min_clients=None)
    assert job.detail.endswith("1 of the 2 needed present")
    job.evict("a"), job.join("b")
    assert job.detail.endswith("1 of the 2 needed present; a lower min_clients would let it go on")


@pytest.mark.parametrize("mishap", [lambda job: job.lose("c"), lambda job: job.fail("c")])
def test_an_outage_pauses_the_job_and_retires_nobody(mishap):
    job = Scenario("abc", min_clients=None, retire_after_rounds=1)
    job.submit("a", "b")
    mishap(job)
    assert "'c'" in job.detail
    job.wait(1e6, silent="c")
    assert (job.record.model, job.record.round.sealed) == (0, False)
    job.join("c")
    job.wait(30)
    assert [each.member for each in job.run_round().counted] == [*"abc"]


def test_a_departure_releases_the_round_and_the_finished_job_says_who_fell_short(federate):
    sites = federate(manual=False, rounds=3, sites=[*"abc"]).join(*"abc")
    train(sites, "abcab")
    sites["c"].leave()
    train(sites, "ab")
    status = sites.job.wait(30)
    assert status.detail == "finished at model 3; of its 3 rounds, it counted 'c' in 1"
    assert [member.counted_rounds for member in status.members.values()] == [3, 3, 1]


def test_a_fork_waits_for_the_members_that_have_not_departed(federate):
    sites = federate(manual=False).join(*"abcd")
    sites["c"].leave()
    sites.job.evict("d")
    assert sites.job.fork(f"{sites.job.name}-fork").status().waiting_for == ("a", "b")


@pytest.mark.parametrize("given_with", ["client", "sums", "updates"])
def test_unequal_sites_reach_the_pooled_optimum(federate, given_with):
    rows = {"a": 215, "b": 215, "d": 12}
    sums = {"n": ()} if given_with == "sums" else {}
    sites = federate(manual=False, rounds=12, sites=rows, sums=sums)
    for name, count in rows.items():
        sites.join(name, examples=count if given_with == "client" else None)
        if sums:
            sites[name].submit_sums({"n": count}, examples=count)
    # What a site gave first outranks what it gives with an update.
    train(sites, rows, 12, rows if given_with == "updates" else dict.fromkeys(rows, 7))
    sites.job.wait(30)
    pooled = np.concatenate([np.full(count, MEANS[name]) for name, count in rows.items()]).mean()
    np.testing.assert_allclose(sites.job.weights()["w"], pooled, atol=1e-5)


def test_c_follows_a_weight_that_comes_late_or_changes(federate):
    sites = federate()
    sites.run_round({"a": giving("variate", 8), "b": giving("variate", 0)})
    sites.join("a", examples=3).join("b", examples=1)
    assert sites.job.variates()["w"].tolist() == [6] * 3
    sites.join("b", examples=5)
    assert sites.job.variates()["w"].tolist() == [3] * 3


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_site_without_examples_is_refused_by_name_where_another_gives_them(federate, order):
    sites = federate(manual=False, sites=[*"ab"]).join(*"ab")
    with pytest.raises(InvalidUpdate, match="'b' gave no number of examples, though 'a' did"):
        train(sites, order + "b", rows={"a": 30})
    status = sites.job.status()
    assert (status.model, status.waiting_for) == (0, ("b",))
    assert status.detail.startswith("the update of 'b' was refused")
    train(sites.join("b", examples=10), "b")
    assert next(sites.job.watch()).counted == ["a", "b"]


def test_a_manual_round_takes_no_mix_either(federate):
    sites = federate().join(*"ab")
    sites.job.open_round()
    descending(np.ones_like)(sites.fetch("b"))
    with pytest.raises(InvalidUpdate, match="'b' gave no number of examples"):
        sites.fetch("a").submit(filled(1), lr_sum=1, examples=30)


def test_a_finished_jobs_results_no_longer_change(federate, caplog):
    def run(name, loss):
        return sites[name].rounds(evaluate=lambda _: Evaluation(loss=loss, examples=10))

    sites = federate(manual=False, rounds=1).join(*"ab")
    loops = [run("a", 1), run("b", 3)]
    for loop in loops:
        descending(np.ones_like)(next(loop))
    assert [next(loop, None) for loop in loops] == [None, None]
    before = sites.job.wait(30) and sites.job.evaluations()
    assert (before[-1].loss, before[-1].metric_sites) == (2, {"loss": 2})
    assert list(run("late", 50)) == []
    assert sites.job.evaluations() == before
    assert "its results leave out this site's: Evaluation(loss=50" in caplog.text
    assert "has finished without any update from this site" in caplog.text


def test_whom_a_job_waits_for_survives_a_restart(tmp_path):
    for _ in range(2):
        with LocalService(state_dir=tmp_path) as service, Coordinator(service.address) as admin:
            job = admin.create_job("j", filled(0), sites=["a", "b"], exist_ok=True)
            assert job.status().waiting_for == ("a", "b")


def test_a_mistyped_name_is_refused_while_the_job_waits_for_a_named_site(federate):
    sites = federate(manual=False, sites=["north", "south"]).join("north")
    with pytest.raises(MemberNotFound, match="no member 'suoth', and is waiting for 'south'"):
        sites.join("suoth")
    assert list(sites.job.status().members) == ["north", "south"]


def test_a_fork_waits_for_a_site_that_left_once_the_job_had_finished(federate):
    sites = federate(manual=False, rounds=1, sites=[*"ab"]).join(*"ab")
    train(sites, "ab")
    sites.job.wait(30)
    sites["a"].leave()
    assert sites.job.fork(f"{sites.job.name}-fork").status().waiting_for == ("a", "b")


def test_the_status_keeps_the_cause_of_a_crash_while_the_round_waits_for_that_site():
    job = Scenario("ab")
    job.submit("a")
    job.fail("b", "UnreadCorrection")
    for step in (lambda: job.wait(1), lambda: job.lose("b")):
        step()
        assert job.detail.startswith("member 'b' failed: UnreadCorrection; round 1 is waiting")


@pytest.mark.parametrize(
    ("options", "way_out"),
    [({"round_timeout": 5}, "member evict"), ({"quorum": 3}, "a lower quorum")],
)
def test_a_round_that_lacks_a_site_names_a_way_out(options, way_out):
    job = Scenario("abc", **options)
    job.submit("a", "b")
    job.lose("c")
    assert way_out in job.detail
