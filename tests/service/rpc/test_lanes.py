"""An upload that comes over several connections."""

import asyncio
from contextlib import closing, contextmanager
from queue import SimpleQueue
from unittest.mock import patch

import numpy as np
import pytest

from fedscaffold import Coordinator
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service.jobs.site import SiteRequests
from fedscaffold_service.limits import Limits
from fedscaffold_service.rpc import lanes
from tests.support.deployment import Deployment
from tests.support.federation import Federation
from tests.support.proxy import Proxy
from tests.support.puppet import CALL_SECONDS, Puppet, open_channel, receipt_of, refused
from tests.support.serving import serving
from tests.support.waiting import eventually

LARGE = np.arange(8 << 18, dtype=np.float32)


class Stream:
    def __init__(self, method, first):
        self._messages = SimpleQueue()
        self.send = self._messages.put
        self.send(first)
        self.call = method(iter(self._messages.get, None), timeout=CALL_SECONDS)


class Upload:
    """Of `[1, 2, 3]`, an element to a chunk."""

    def __init__(self, site, upload_id=7):
        self.site, self.upload_id = site, upload_id
        messages = site.upload(site.fetch().ticket, {"w": [1, 2, 3]}, lr_sum=1, chunk_bytes=8)
        header, *self.chunks, self._closing = messages
        header.header.upload_id = upload_id
        self.main = Stream(site.stub.SubmitUpdate.future, header)

    def lane(self, site=None):
        """None if it is not granted."""
        header = pb.LaneHeader(**(site or self.site).addressing, upload_id=self.upload_id)
        lane = Stream(self.site.stub.OpenLane, pb.OpenLaneRequest(header=header))
        if (reply := next(lane.call, None)) is None:
            return None
        lane.pointer = pb.SubmitUpdateRequest(lane=reply.lane)
        return lane

    def finish(self, *messages):
        for message in (*messages, self._closing, None):
            self.main.send(message)
        return receipt_of(self.main.call.result())


@contextmanager
def two_sites(state_dir, **limits):
    with (
        serving(state_dir, limits=Limits(**limits)) as address,
        Coordinator(address) as coordinator,
        open_channel(address) as channel,
    ):
        job = coordinator.create_job("job", {"w": np.zeros(3)}, manual=True)
        sites = [Puppet(channel, "job", name).enroll() for name in "ab"]
        job.open_round(["a", "b"])
        yield job, *sites


def test_chunks_count_in_the_order_that_the_upload_gives(tmp_path):
    with two_sites(tmp_path) as (job, a, _):
        upload = Upload(a)
        one, other = upload.lane(), upload.lane()
        one.send(pb.OpenLaneRequest(chunk=upload.chunks[2].chunk))
        one.send(None)
        other.send(pb.OpenLaneRequest(chunk=upload.chunks[0].chunk))
        assert upload.finish(other.pointer, upload.chunks[1], one.pointer) == "accepted"
        assert list(other.call) == []
        job.close_round()
        assert job.weights()["w"].tolist() == [1, 2, 3]


def test_all_uploads_share_one_budget_which_an_upload_gives_back(tmp_path):
    with two_sites(tmp_path, max_lanes=2) as (_, a, b):
        first, second = Upload(a), Upload(b)
        held = [first.lane(), first.lane()]
        assert all(held)
        assert second.lane() is None
        assert first.finish(*first.chunks) == "accepted"
        assert eventually(second.lane)


def test_a_lane_joins_no_other_members_upload(tmp_path, monkeypatch):
    with two_sites(tmp_path) as (_, a, b):
        upload = Upload(a)
        assert upload.lane()
        monkeypatch.setattr(lanes, "_SECONDS_TO_MEET", 0.05)
        assert upload.lane(b) is None


@pytest.mark.parametrize(
    ("message", "kind", "saying"),
    [
        (None, "ServiceUnavailable", "lane 1 of the upload ended before its chunk"),
        (pb.OpenLaneRequest(header={}), "InvalidUpdate", "lane 1 has a message that is not a"),
        (pb.OpenLaneRequest(chunk=b""), "InvalidUpdate", "a chunk has 0 bytes"),
    ],
)
def test_a_lane_without_its_chunk_costs_only_that_attempt(tmp_path, message, kind, saying):
    with two_sites(tmp_path) as (_, a, _):
        upload = Upload(a)
        (lane := upload.lane()).send(message)
        with refused(kind, saying):
            upload.finish(lane.pointer, *upload.chunks[1:])
        with refused("InvalidUpdate", "the upload has no lane 1"):
            Upload(a).finish(lane.pointer)
        assert Upload(a).finish(*upload.chunks) == "accepted"


@pytest.mark.parametrize(
    ("most", "wanted", "offered"), [(5, 99, 2), (32, 99, 16), (32, 3, 3), (32, 0, 0)]
)
def test_a_member_is_offered_the_lanes_that_it_wants_up_to_an_equal_share(
    tmp_path, most, wanted, offered
):
    with two_sites(tmp_path, max_lanes=most) as (_, a, _):
        assert next(a.start_fetch(wanted_lanes=wanted)).header.lanes == offered


@pytest.fixture
def lanes_asked_for(monkeypatch):
    asked, carry = [], lanes.Lanes.carry

    async def counted(self, call, site, upload_id):
        asked.append(upload_id)
        await carry(self, call, site, upload_id)

    monkeypatch.setattr(lanes.Lanes, "carry", counted)
    return asked


def submit_from_afar(federation, round_trip):
    federation["a"]._calls._link._round_trip = round_trip
    round = federation.invite()
    assert round.submit({"w": LARGE}, lr_sum=1).status == "accepted"
    federation.job.close_round()
    np.testing.assert_array_equal(federation.job.weights()["w"], LARGE)


@pytest.mark.parametrize(
    ("round_trip", "megabits", "count"),
    [(0.01, 1000, 0), (0.04, 20, 0), (0.04, 100, 2), (0.15, 1000, 4)],
)
def test_the_sdk_opens_the_lanes_that_its_link_needs(federate, round_trip, megabits, count):
    federation = federate({"w": 0 * LARGE})
    calls = federation["a"]._calls
    calls._link._bytes_per_second = megabits * 1e6 / 8
    with patch.object(calls.connection, "lane", wraps=calls.connection.lane) as opened:
        submit_from_afar(federation, round_trip)
    assert opened.call_count == count


@pytest.mark.parametrize(
    "fates",
    [
        ("refused",) * 4,
        ("silent",) * 4,
        ("refused", "granted", "silent", "granted"),
        ("granted", "late", "late", "granted"),
    ],
)
def test_a_chunk_that_went_ahead_on_a_lane_that_is_not_granted_arrives_once_and_in_its_place(
    federate, monkeypatch, fates
):
    left, carry = list(fates), lanes.Lanes.carry

    async def fated(self, call, site, upload_id):
        fate = left.pop(0)
        await asyncio.sleep({"silent": 60, "late": 0.15}.get(fate, 0))
        if fate != "refused":
            await carry(self, call, site, upload_id)

    monkeypatch.setattr(lanes.Lanes, "carry", fated)
    federation = federate({"w": 0 * LARGE})
    federation["a"]._calls.connection.retry_timeout = 0
    submit_from_afar(federation, 0.03)
    assert left == []


def test_lanes_connect_while_the_site_trains_and_its_upload_uses_them(service, federate):
    with Proxy(service.address) as proxy:
        federation = Federation(proxy.address, federate({"w": 0 * LARGE}).job)
        federation["a"]._calls._link._round_trip = 0.15
        round = federation.invite()
        eventually(lambda: proxy.connections == 1 + 4)
        assert round.submit({"w": LARGE}, lr_sum=1).status == "accepted"
        federation.close()
    assert proxy.connections == 1 + 4


def test_a_site_connects_lanes_for_the_variate_too_and_drops_them_if_it_fails(federate):
    federation = federate({"w": 0 * LARGE})
    calls = federation["a"]._calls
    calls._link._round_trip = 0.15
    federation.invite().submit({"w": LARGE}, variate={"w": LARGE})
    federation.job.close_round()
    calls._link._bytes_per_second = 1e9
    round = federation.invite()
    (channel,) = calls.connection._channels
    assert len(channel._unused_lanes) == 8
    round.fail("out of memory")
    assert channel._unused_lanes == []


def test_buffers_count_towards_the_lanes_of_an_upload(federate):
    federation = federate({"w": np.zeros(3), "table": LARGE}, buffers=["table"])
    federation["a"]._calls._link._round_trip = 0.15
    assert federation.invite()._header.lanes == 4


def test_an_upload_without_lanes_learns_the_speed_that_asks_for_them_again(federate):
    federation = federate({"w": 0 * LARGE})
    link = federation["a"]._calls._link
    link._bytes_per_second = 0.0
    submit_from_afar(federation, 20)
    assert link.wanted_lanes == 4


def test_the_sdk_measures_its_round_trip_before_its_first_round(federate, monkeypatch):
    async def slowly(self):
        await asyncio.sleep(0.05)
        return 20.0

    monkeypatch.setattr(SiteRequests, "heartbeat", slowly)
    federation = federate({"w": 0 * LARGE})
    federation.invite()
    assert 0.05 <= federation["a"]._calls._link._round_trip < 30


def test_the_sdk_retries_a_cut_upload_without_lanes(service, federate, lanes_asked_for):
    with Proxy(service.address) as proxy:
        federation = Federation(proxy.address, federate({"w": 0 * LARGE}).job)
        fault = proxy.arm("cut", "up", after=4 << 20)
        submit_from_afar(federation, 0.15)
        federation.close()
    assert fault.struck
    assert len(set(lanes_asked_for)) <= 1
    assert proxy.connections >= 1 + 4


def test_lanes_carry_the_sites_credentials_and_leave_it_its_other_calls(tmp_path, monkeypatch):
    granted, read_ahead = [], lanes._read_ahead

    async def counted(call, lane):
        granted.append(call.caller.site.member)
        await read_ahead(call, lane)

    async def once_all_are_granted(self, *arguments):
        await asyncio.to_thread(eventually, lambda: len(granted) == 4)
        return await submit(self, *arguments)

    submit = SiteRequests.submit
    monkeypatch.setattr(lanes, "_read_ahead", counted)
    monkeypatch.setattr(lanes, "_SECONDS_TO_MEET", 60)
    monkeypatch.setattr(SiteRequests, "submit", once_all_are_granted)
    with Deployment(tmp_path, max_site_streams=2) as deployment:
        job = deployment.coordinator.create_job("job", {"w": 0 * LARGE}, manual=True)
        access = {"tls": deployment.tls, "token": job.issue_token("a")}
        with closing(Federation(deployment.address, job, **access)) as federation:
            submit_from_afar(federation, 0.15)
    assert granted == ["a"] * 4
