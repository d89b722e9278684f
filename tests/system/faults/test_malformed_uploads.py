"""Uploads that a wrong client could send: each gets a precise status and changes nothing."""

import copy
import math
from types import SimpleNamespace

import grpc
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedscaffold import Coordinator
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import tensor_pb2
from testbed.service import ServiceProcess
from tests.support.puppet import CALL_SECONDS, Puppet, open_channel, refused
from tests.support.serving import blobs_in
from tests.support.waiting import eventually
from tests.system.faults.strategies import MEMORY_CAP, SEEDED, assert_precise

WEIGHTS = {
    "wide": np.ones(10),
    "narrow": np.ones((2, 3), np.float32),
    "half": np.ones(4, np.float16),
    "brain": np.ones(4, ml_dtypes.bfloat16),
    "mean": np.ones(2, np.float32),
    "count": np.int64(3),
    "seen": np.array([True, False]),
}
TRAINABLE = ["wide", "narrow", "half", "brain"]
tensor_numbers = st.integers(0, len(WEIGHTS) - 1)


@pytest.fixture(scope="module")
def arena(tmp_path_factory):
    """Round 1 is open for a and b, in two jobs. At the end, a's sound update must still count."""
    state_dir = tmp_path_factory.mktemp("uploads") / "state"
    with (
        ServiceProcess(state_dir) as service,
        Coordinator(service.address) as coordinator,
        open_channel(service.address) as channel,
    ):
        idle_memory = service.peak_memory()
        jobs, sites = {}, {}
        for name in ("job", "other"):
            jobs[name] = coordinator.create_job(name, WEIGHTS, buffers=["mean"], manual=True)
            sites |= {(name, member): Puppet(channel, name, member).enroll() for member in "ab"}
            jobs[name].open_round()
        tickets = {key: site.fetch().ticket for key, site in sites.items()}
        site, blobs = sites["job", "a"], blobs_in(state_dir)

        def sound(weights=WEIGHTS, variate=WEIGHTS):
            return site.upload(tickets["job", "a"], weights, variate=variate, chunk_bytes=64)

        yield SimpleNamespace(site=site, sound=sound, tickets=tickets, channel=channel)
        assert service.peak_memory() - idle_memory < MEMORY_CAP
        eventually(lambda: blobs_in(state_dir) == blobs)
        assert site.send(sound()) == "accepted"


@settings(SEEDED, max_examples=60)
@given(order=st.lists(st.integers(0, 6), max_size=8) | st.permutations(range(7)))
def test_messages_out_of_order_are_refused(arena, order):
    messages = arena.sound()
    assert len(messages) == 7
    if order[:1] == [0] and order[6:7] == [6]:
        order = order[:6]  # it could be whole, and chunks carry no number
    with refused("InvalidUpdate", "header|closing|first message|bytes|holds|NaN|too far"):
        arena.site.send([messages[n] for n in order])


@settings(SEEDED, max_examples=40)
@given(change=st.integers(-200, 200).filter(bool), closing_agrees=st.booleans())
def test_a_wrong_length_is_refused_whatever_the_closing_message_says(arena, change, closing_agrees):
    header, *chunks, closing = arena.sound()
    data = b"".join(each.chunk for each in chunks)
    data = data[:change] if change < 0 else data + bytes(change)
    if closing_agrees:
        closing.closing.total_bytes = len(data)
    with refused("InvalidUpdate", "bytes"):
        arena.site.send([header, pb.SubmitUpdateRequest(chunk=data), closing])


@pytest.mark.parametrize(
    ("tail", "complaint"),
    [
        ([], "without its closing message"),
        ([pb.SubmitUpdateRequest(closing=tensor_pb2.Closing())], "closing message counts 0"),
        ([pb.SubmitUpdateRequest(chunk=b"")], "a chunk has 0 bytes"),
        ([pb.SubmitUpdateRequest(chunk=bytes(2**20 + 1))], "a chunk has 1048577 bytes"),
        ([pb.SubmitUpdateRequest()], "an empty message"),
    ],
    ids=["unclosed", "miscounted", "empty chunk", "long chunk", "empty message"],
)
def test_every_byte_without_a_sound_closing_message_counts_for_nothing(arena, tail, complaint):
    with refused("InvalidUpdate", complaint):
        arena.site.send([*arena.sound()[:-1], *tail])


@settings(SEEDED, max_examples=120)
@given(
    number=tensor_numbers,
    flaw=st.one_of(
        st.tuples(st.sampled_from(["missing", "repeated", "extra", "moved"]), st.none()),
        st.tuples(st.just("dtype"), st.integers(-1, 20)),
        st.tuples(
            st.just("shape"),
            st.lists(st.sampled_from([0, 1, 2, 10, 2**31, 2**32, 2**63, 2**64 - 1]), max_size=40),
        ),
    ),
)
def test_a_wrong_tensor_is_refused_by_name(arena, number, flaw):
    (kind, value), messages = flaw, arena.sound()
    specs = messages[0].header.tensors
    spec, before = specs[number], copy.deepcopy(messages[0])
    named = spec.name
    if kind in ("repeated", "extra", "moved"):
        specs.add().CopyFrom(spec)
    if kind == "extra":
        named = specs[-1].name = "surplus"
    elif kind in ("missing", "moved"):
        del specs[number]
        named = specs[number].name if kind == "moved" else named
    elif kind == "dtype":
        spec.dtype = value
    elif kind == "shape":
        spec.shape[:] = value
    if messages[0] != before:
        with refused("InvalidUpdate", f"'{named}'"):
            arena.site.send(messages)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("part", "name"),
    [*(("weights", name) for name in [*TRAINABLE, "mean"]), *(("variate", n) for n in TRAINABLE)],
)
def test_a_value_that_is_not_finite_is_refused_by_name(arena, part, name, value):
    spoiled = WEIGHTS[name].copy()
    spoiled.flat[-1] = value
    with refused("InvalidUpdate", f"'{name}'"):
        arena.site.send(arena.sound(**{part: WEIGHTS | {name: spoiled}}))


@pytest.mark.parametrize("owner", [("job", "b"), ("other", "a")])
def test_another_members_or_jobs_ticket_is_refused(arena, owner):
    with refused("InvalidUpdate", "ticket"):
        arena.site.submit(arena.tickets[owner], WEIGHTS, lr_sum=1)
    with refused("InvalidUpdate", "ticket"):
        arena.site.fail(arena.tickets[owner])


@pytest.mark.parametrize("value", [0, 2, 2**31, 2**32 - 1])
@pytest.mark.parametrize("field", ["round", "attempt", "enrolment"])
def test_a_ticket_that_was_never_issued_is_refused(arena, field, value):
    messages = arena.sound()
    setattr(messages[0].header.ticket, field, value)
    with refused("InvalidUpdate", "no such ticket"):
        arena.site.send(messages)


@settings(SEEDED, max_examples=60)
@given(place=st.integers(0, 5), noise=st.binary(max_size=40))
def test_bytes_that_are_no_message_get_a_precise_status(arena, place, noise):
    messages = [each.SerializeToString() for each in arena.sound()[:-1]]
    messages[place:] = [noise]
    call = arena.channel.stream_unary("/fedscaffold.v1.AggregationService/SubmitUpdate")
    with pytest.raises(grpc.RpcError) as caught:
        call(iter(messages), timeout=CALL_SECONDS)
    assert_precise(caught.value)
