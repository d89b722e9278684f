"""The sums that sites give before a job starts."""

import grpc
import numpy as np
import pytest

from fedscaffold import Coordinator, InvalidOption, InvalidRequest, WrongState
from fedscaffold._transport.streams import upload
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service import LocalService
from tests.support.federation import Federation, filled, giving

SHAPES = {"rows": (), "column": 2}


def give(federation, **values):
    return [
        federation[name].submit_sums({"rows": v, "column": [v, -2 * v]}, examples=10).status
        for name, v in values.items()
    ]


def plain(totals):
    return {name: each.tolist() for name, each in totals.sums.items()}, totals.members


def test_the_job_starts_once_every_present_site_has_given_its_sums(federate):
    sites = federate(manual=False, min_clients=3, sums=SHAPES).join(*"abcd")
    assert sites["d"].weights(0)["w"].tolist() == [0, 0, 0]
    assert give(sites, a=1, b=2, c=4) == ["accepted"] * 3
    status = sites.job.status()
    assert (status.state, status.waiting_for) == ("waiting", ("d",))
    with pytest.raises(TimeoutError, match="waiting for the sums of 'd'"):
        sites["a"].totals(timeout=0)
    give(sites, d=8)
    for totals in (sites["a"].totals(), sites.job.totals()):
        assert plain(totals) == ({"column": [15, -30], "rows": 15}, tuple("abcd"))
        assert totals.examples == 40
    assert sites.fetch("d").number == 1


def test_sums_count_once_and_the_totals_never_change(federate):
    sites = federate(sums=SHAPES, min_clients=3)
    assert give(sites, a=1) + give(sites, a=100, b=2, c=4) == [
        *("accepted", "duplicate", "accepted", "accepted")
    ]
    first = plain(sites.job.totals())
    assert first == ({"column": [7, -14], "rows": 7}, tuple("abc"))
    assert give(sites, a=100, late=8) == ["duplicate", "stale"]
    sites.job.evict("b")
    assert plain(sites["late"].totals()) == first
    assert "the totals leave out 'late', and still include 'b'" in sites.job.status().detail


def test_no_total_of_fewer_than_three_sites_is_shown_unless_the_job_allows_it(federate, caplog):
    sites = federate(sums=SHAPES, min_clients=1)
    assert "will wait for 3 sites" in caplog.text
    give(sites, a=1, b=2)
    with pytest.raises(TimeoutError, match="2 of the 3 members that min_sum_sites asks for"):
        sites.job.totals(timeout=0)
    with pytest.raises(WrongState, match="no totals yet"):
        sites.job.open_round()
    with pytest.raises(InvalidOption, match="min_sum_sites is fixed"):
        sites.job.configure(min_sum_sites=2)
    sites.job.finish()
    with pytest.raises(WrongState, match="finished before it had its totals"):
        sites.job.totals()
    pair = federate(sums=SHAPES, sites=["a", "b"], min_sum_sites=2)
    give(pair, a=1, b=2)
    assert pair.job.totals().sums["rows"] == 3


def test_a_site_that_departs_before_the_start_takes_its_sums_along(federate):
    sites = federate(sums=SHAPES, min_clients=3)
    give(sites, a=1, gone=100)
    sites["gone"].leave()
    give(sites, b=2, c=4)
    assert plain(sites.job.totals()) == ({"column": [7, -14], "rows": 7}, tuple("abc"))


def test_the_order_of_arrival_changes_no_bit(federate):
    values = {"a": 1e16, "b": -1e16, "c": 1.0}
    for order in ("abc", "cab"):
        sites = federate(sums=SHAPES, min_clients=3)
        give(sites, **{name: values[name] for name in order})
        assert sites.job.totals().sums["rows"] == 1


def test_a_site_that_would_hold_up_the_totals_is_told_what_to_give(federate):
    sites = federate(manual=False, sums=SHAPES, min_clients=3)
    for wait in (sites["a"].fetch_round, sites["a"].totals):
        with pytest.raises(WrongState, match="needs the sums 'column', 'rows' from member 'a'"):
            wait()
    with pytest.raises(WrongState, match="takes no sums"):
        federate().job.totals()


def test_in_a_job_weighted_by_examples_the_sums_bring_the_weight(federate):
    sites = federate(sums={"n": ()}, weighting="examples", min_clients=2, min_sum_sites=2)
    for name, rows in (("a", 1), ("b", 3)):
        sites[name].submit_sums({"n": rows}, examples=rows)
    sites.job.totals()
    with pytest.raises(InvalidRequest, match="enrolled with 3 examples, not 5"):
        sites["b"].submit_sums({"n": 5}, examples=5)
    with pytest.raises(WrongState, match="needs the sums"):
        sites.fetch("late")
    sites["late"].submit_sums({"n": 4}, examples=4)
    sites.set_variate("b", 8.0)
    assert sites.job.variates()["w"].tolist() == [3 * 8 / (1 + 3 + 4)] * 3


@pytest.mark.parametrize(
    ("sums", "message"),
    [
        ({"rows": 1}, "'column' is missing"),
        ({"rows": 1, "column": [1, 2], "x": 1}, "'x' is not expected"),
        ({"rows": 1, "column": [1]}, r"'column' has shape \(1,\), not \(2,\)"),
        ({"rows": 1, "column": [1, np.nan]}, "'column' holds NaN"),
        ({"rows": -1e301, "column": [1, 2]}, "'rows' holds NaN, infinity or a value beyond"),
    ],
)
def test_malformed_sums_are_refused_by_name_at_both_ends(federate, sums, message):
    sites = federate(sums=SHAPES, min_clients=3)
    with pytest.raises(InvalidRequest, match=message):
        sites["a"].submit_sums(sums, examples=1)
    arrays = {name: np.array(sums[name], float) for name in sorted(sums)}
    specs = [{"name": name, "shape": array.shape} for name, array in arrays.items()]
    header = pb.SumsHeader(job={"name": sites.job.name}, member="a", sums=specs, examples=1)
    stub = sites["a"]._calls.connection.aggregation
    with pytest.raises(grpc.RpcError, match=message):
        stub.SubmitSums(upload(pb.SubmitSumsRequest, header, arrays.values()))
    assert give(sites, a=1) == ["accepted"]


@pytest.mark.parametrize("sums", [{"g": (3000, 3000)}, {"g": (0,)}, {"g": "2"}, ["g"]])
def test_shapes_that_no_job_can_have_are_refused(federate, sums):
    with pytest.raises(InvalidOption, match="sum"):
        federate(sums=sums)


def test_a_gram_matrix_of_2048_features_fits(federate):
    sites = federate(sums={"gram": (2048, 2048), "sum": 2048}, min_clients=2, min_sum_sites=2)
    row = np.arange(2048, dtype=np.float32)
    for name in "ab":
        sites[name].submit_sums({"gram": np.outer(row, row), "sum": row}, examples=1)
    assert np.array_equal(sites["a"].totals().sums["gram"], np.outer(row, 2 * row))


def test_sums_and_totals_survive_restarts(tmp_path):
    for step in ({"a": 1, "b": 2}, {"a": 100, "c": 4}, {"d": 8}):
        with LocalService(state_dir=tmp_path) as service, Coordinator(service.address) as admin:
            job = admin.create_job("j", filled(0), sums=SHAPES, min_clients=3, exist_ok=True)
            sites = Federation(service.address, job)
            give(sites, **step)
            if "b" not in step:
                assert plain(job.totals()) == ({"column": [7, -14], "rows": 7}, tuple("abc"))
            sites.close()
    assert len(list((tmp_path / "blobs").iterdir())) == 2  # model 0 and the totals


def test_a_job_with_sums_must_know_its_sites_and_says_so_to_the_first(federate):
    sites = federate(manual=False, sums=SHAPES)
    with pytest.raises(WrongState, match=r"must know whom to wait for.*sites.*min_clients"):
        sites.join("a")
    for name in "abcd":
        sites.job.add_site(name)
    give(sites, a=1, b=2, c=4)
    assert sites.job.status().waiting_for == ("d",)
    give(sites, d=8)
    assert sites.job.totals().sums["rows"] == 15


@pytest.fixture
def fixed(federate):
    sites = federate(manual=False, sums=SHAPES, sites=[*"abc"], fixed_members=True, rounds=2)
    give(sites, a=1, b=2, c=4)
    sites.job.totals()
    return sites


def test_with_fixed_members_a_site_outside_the_totals_has_no_seat_and_no_weight(fixed):
    assert give(fixed, late=8) == ["stale"]
    for name, variate in zip("abc", (1, 2, 6), strict=True):
        giving("variate", variate)(fixed.fetch(name))
    assert fixed.fetch("a").correction["w"].tolist() == [3 - 1] * 3
    with pytest.raises(TimeoutError):
        fixed["late"].fetch_round(timeout=0)


@pytest.mark.parametrize("departure", ["left", "evicted"])
def test_with_fixed_members_the_job_does_not_end_without_one_in_the_totals(fixed, departure):
    fixed["c"].leave() if departure == "left" else fixed.job.evict("c")
    fixed.answer("a", "b")
    status = fixed.job.status()
    assert (status.model, status.waiting_for) == (0, ("c",))
    assert f"{departure}: 'c'; the totals include them" in status.detail
    fixed.job.enroll("c")
    fixed.join("c").answer("c", *"abc")
    assert [each.counted for each in fixed.job.watch()] == [[*"abc"]] * 2


@pytest.mark.parametrize("option", [{"quorum": 2}, {"round_timeout": 5}, {"fraction": 0.5}])
def test_fixed_members_allow_no_smaller_round(fixed, option):
    with pytest.raises(InvalidOption, match="needs all the members in its totals"):
        fixed.job.configure(**option)


def test_a_job_that_names_too_few_sites_for_a_total_is_refused(federate):
    with pytest.raises(InvalidOption, match="must cover 3 sites, and this job names 2"):
        federate(sums=SHAPES, sites=["a", "b"])
