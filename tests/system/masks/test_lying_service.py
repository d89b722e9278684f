"""An operator who alters the service's answers gets a refusal, or noise that is detected."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedscaffold import CorruptData, Policy, PolicyRefusal, WrongState
from fedscaffold._tooling import signing_key
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold.v1 import masking_pb2
from tests.support.waiting import eventually
from tests.system.masks.middle import Cut
from tests.system.masks.reference import SIZE, quadratics

pytestmark = pytest.mark.slow

PROBLEM = quadratics("abcd")


@pytest.fixture
def wary(masked, middle, tmp_path):
    """Makes four sites that list each other's fingerprints."""

    def make(weights=None, **options):
        keys = (signing_key(tmp_path / name).public_key().public_bytes_raw() for name in "abcd")
        policy = Policy(peers=[hashlib.sha256(key).hexdigest()[:32] for key in keys])
        sites = masked(
            weights, "abcd", through=middle, **{"rounds": 3, "max_attempts": 50} | options
        )
        return sites.join(*"abcd", policy=policy)

    return make


def play_round(sites):
    for name, site in PROBLEM.items():
        site.answer(sites.fetch(name))


def assert_refuses(sites, middle, why, *, uploads=0):
    """Site "a" stops, having made only that many uploads, and the coordinator can see why."""
    eventually(lambda: sites.job.status().members["a"].refusals)
    with pytest.raises(PolicyRefusal, match=why):
        any(round.fail("the refusal is on its way") for round in sites["a"].rounds())
    assert sum(call.step == "words" and call.member == "a" for call in middle.seen) == uploads


def on_roster(middle, change):
    """Changes the entries that site "a" is to mask with."""

    def after(call):
        if call.step == "mask" and call.member == "a":
            entries = change(list(call.answers[1].entries))
            call.answers[1:] = [pb.FollowSumResponse(entries=entries)]

    middle.after = after


def forged(entry, key=None, **fields):
    """The entry with other fields, signed by `key` or left with its old signature."""
    said = masking_pb2.Statement.FromString(entry.offer.statement)
    said.MergeFrom(masking_pb2.Statement(**fields))
    if key is not None:
        said.signing_key = key.public_key().public_bytes_raw()
    data = said.SerializeToString()
    signature = key.sign(b"fedscaffold offer" + data) if key else entry.offer.signature
    return masking_pb2.RosterEntry(
        offer={"statement": data, "signature": signature}, weight=entry.weight
    )


def weighing(entries, *weights):
    return [
        masking_pb2.RosterEntry(offer=e.offer, weight=w)
        for e, w in zip(entries, weights, strict=True)
    ]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (
            lambda e: [e[0], *(forged(x, Ed25519PrivateKey.generate()) for x in e[1:])],
            "not among its peers",
        ),
        (lambda e: [*e[:3], forged(e[3], exchange_key=b"\x09" * 32)], "is not signed by its own"),
        (lambda e: e[:2], "roster has 2 sites"),
        (lambda e: [e[0], e[1], e[1]], "two of its sites have one member"),
        (lambda e: e[1:], "lacks this site's offer"),
        (lambda e: weighing(e, 10**9, 1, 1, 1), "weighs this site by 1000000000"),
    ],
    ids=["invented sites", "swapped key", "two sites", "one site twice", "not in it", "weights"],
)
def test_a_false_roster_is_refused(wary, middle, change, why):
    on_roster(middle, change)
    play_round(sites := wary())
    assert_refuses(sites, middle, why)


@pytest.mark.parametrize("own", ["old", "new"])
def test_a_roster_of_the_round_before_is_refused(wary, middle, own):
    play_round(sites := wary())
    sites.await_model(1)
    roster = next(call for call in middle.seen if call.step == "mask")
    old = list(roster.answers[1].entries)
    on_roster(middle, lambda new: old if own == "old" else [new[0], *old[1:]])
    play_round(sites)
    assert_refuses(sites, middle, "lacks this site's offer|given different", uploads=1)


def other_model(answers):
    answers[1].chunk = b"\x01" + answers[1].chunk[1:]


def other_variate(answers):
    answers[-1].chunk = answers[-1].chunk[:-8] + np.float64(1).tobytes()


def other_config(answers):
    answers[0].header.config_json = '{"lr": 0}'


def other_schedule(answers):
    answers[0].header.total_rounds = 1


@pytest.mark.parametrize("change", [other_model, other_variate, other_config, other_schedule])
def test_sites_that_were_given_different_things_never_upload(wary, middle, change):
    def after(call):
        if call.method == "FetchRound" and call.member != "a" and len(call.answers) > 1:
            change(call.answers)

    middle.after = after
    play_round(sites := wary())
    discarded = eventually(lambda: sites.job.history(discarded=True))[0].discarded
    assert discarded == "its sites were given different models, variates, configs or totals"

    # A service that lies would hand out the roster all the same.
    def hand_out(call):
        if call.method == "FollowSum" and call.member == "a" and not call.first.withdrawal:
            eventually(lambda: len([each for each in middle.seen if each.step == "offer"]) == 8)
            offers = [each.first.offer for each in middle.seen if each.step == "offer"][4:]
            step = {"action": masking_pb2.SUM_ACTION_MASK, "roster": 9}
            entries = (pb.FollowSumResponse(entries=[{"offer": o, "weight": 1}]) for o in offers)
            call.answers = [pb.FollowSumResponse(step=step), *entries]

    middle.before = hand_out
    play_round(sites)
    assert_refuses(sites, middle, "given different")


def test_another_frozen_tensor_is_refused(wary, middle):
    sites = wary({"base": np.ones(2), "w": np.zeros(SIZE)}, frozen=["base"])
    middle.after = lambda call: call.method == "FetchRound" and other_model(call.answers)
    with pytest.raises(CorruptData, match="'base' does not match its digest"):
        sites.fetch("a")


def test_rosters_that_differ_between_sites_give_noise_which_is_not_taken_for_a_model(wary, middle):
    on_roster(middle, lambda entries: weighing(entries, 10, 20, 30, 39))
    play_round(sites := wary())
    assert (
        "masks did not cancel" in eventually(lambda: sites.job.history(discarded=True))[0].discarded
    )
    assert sites.job.status().model == 0


def test_a_site_that_has_revealed_does_not_mask_again(wary, middle):
    def mask_again(call):
        if call.step == "seed" and call.member == "a":
            roster = next(each for each in middle.seen if each.step == "mask")
            step = {"action": masking_pb2.SUM_ACTION_MASK, "roster": 2}
            call.answers = [
                pb.FollowSumResponse(step=step),
                pb.FollowSumResponse(entries=roster.answers[1].entries[:3]),
            ]

    middle.before = mask_again
    play_round(sites := wary())
    assert_refuses(sites, middle, "mask again what it has revealed", uploads=1)


def test_a_site_that_has_masked_again_does_not_reveal_its_first_seed(wary, middle):
    def both(call):
        if call.step == "reveal" and call.member == "a":
            roster = next(each for each in middle.seen if each.step == "mask")
            if sum(each.step == "words" and each.member == "a" for each in middle.seen) == 1:
                step = {"action": masking_pb2.SUM_ACTION_MASK, "roster": 2}
                call.answers = [
                    pb.FollowSumResponse(step=step),
                    pb.FollowSumResponse(entries=roster.answers[1].entries[:3]),
                ]

    middle.after = both
    play_round(sites := wary())
    assert_refuses(sites, middle, "seed of another roster", uploads=2)
    assert not any(
        call.method == "FollowSum" and call.member == "a" and call.first.seed
        for call in middle.seen
    )


def test_a_site_whose_peers_were_told_that_their_round_did_not_count_refuses(wary, middle):
    """The next sum would otherwise differ from the first by this site's variate alone."""

    def void_the_others(call):
        if call.method == "FetchRound" and call.member != "a":
            call.answers[0].header.masked.ClearField("key")

    play_round(sites := wary())
    sites.await_model(1)
    middle.after = void_the_others
    play_round(sites)
    assert_refuses(sites, middle, "which rounds have counted", uploads=1)


def test_a_site_that_asks_for_all_refuses_a_roster_with_one_left_out(masked, middle):
    sites = masked(None, "abcd", through=middle, rounds=1).join(*"abcd", policy=Policy(min_sites=4))
    on_roster(middle, lambda entries: entries[:3])
    play_round(sites)
    assert_refuses(sites, middle, "fewer than 4 sites")


def test_sums_are_added_up_with_one_roster_only_even_after_a_restart(masked, middle):
    """The totals of four sites and of three would give the fourth's sums."""
    sites = masked(None, "abcd", through=middle, rounds=1, sums={"s": 2})

    def keep_the_seed(call):
        if call.step == "seed" and call.member == "a":
            call.answers = [pb.FollowSumResponse(step={"action": masking_pb2.SUM_ACTION_OVER})]

    def give(client):
        return client.submit_sums({"s": [1, 2]}, examples=20)

    middle.before = keep_the_seed
    sites.each(give, "abcd")
    eventually(
        lambda: any(
            c.method == "FollowSum" and c.member == "a" and c.first.seed for c in middle.seen
        )
    )
    on_roster(middle, lambda entries: entries[:3])
    give(sites.join("a")["a"])
    with ThreadPoolExecutor(1) as pool, pytest.raises(PolicyRefusal, match="with other sites"):
        pool.submit(sites["a"].totals, timeout=60).result()


def test_a_site_is_not_given_a_variate_from_another_attempt_than_its_peers(wary, middle):
    """Two variates of one round differ by the site's gradients at two models."""
    play_round(sites := wary())
    sites.await_model(1)
    key = signing_key(sites.folder / "b")
    on_roster(middle, lambda e: [e[0], forged(e[1], key, counted_roster=bytes(32)), *e[2:]])
    play_round(sites)
    assert_refuses(sites, middle, "which rounds have counted", uploads=1)


def test_a_config_that_a_program_has_read_must_be_that_of_the_rounds(wary, middle):
    def other_config(call):
        if call.method == "Enroll":
            call.answers[0].config_json = '{"lr": 1e-12}'

    middle.after = other_config
    sites = wary()
    assert sites["a"].config == {"lr": 1e-12}
    with pytest.raises(WrongState, match="not the one that this program read"):
        sites.fetch("a")
    assert sites.fetch("b").config == {}


def test_a_revealed_update_is_not_offered_again(wary, middle):
    def again(call):
        if call.step == "over":
            call.answers[0].step.action = masking_pb2.SUM_ACTION_AGAIN

    middle.after = again
    play_round(sites := wary())
    sites["a"].close()
    assert sum(call.step == "offer" and call.member == "a" for call in middle.seen) == 1


def test_a_site_keeps_to_its_first_weight(wary, middle):
    """Two sums that weigh one site differently give that site."""
    play_round(sites := wary(algorithm="fedavg"))
    sites.await_model(1)
    on_roster(middle, lambda entries: weighing(entries, 7, 7, 7, 7))
    play_round(sites)
    assert_refuses(sites, middle, "weighs this site by 7", uploads=1)


def test_a_site_that_has_stopped_training_keeps_no_variate_to_be_asked_for(wary, middle):
    play_round(sites := wary())
    sites.await_model(1)
    round = sites.fetch("a")
    round.submit(round.weights, lr_sum=0)
    for name in "bcd":
        PROBLEM[name].answer(sites.fetch(name))
    sites.await_model(2)
    words = [call for call in middle.seen if call.step == "words" and call.member == "a"]

    def skip_the_restart(call):
        if call.method == "FetchRound":
            call.answers[0].header.masked.key = words[-1].first.words.exchange_key

    middle.after = skip_the_restart
    with pytest.raises(WrongState, match="names a variate that this site"):
        sites.fetch("a")


def test_a_seed_that_did_not_get_through_is_not_sent_once_its_attempt_is_over(masked, middle):
    sites = masked(None, "abcd", through=middle, rounds=2, quorum=3, presence_timeout=1)

    def cut_off(call):
        has_seed = any(each.step == "seed" and each.member == "d" for each in middle.seen)
        is_over = sites.job.history(discarded=True)
        if call.method == "FollowSum" and call.member == "d" and has_seed and not is_over:
            raise Cut

    middle.before = cut_off
    play_round(sites.join(*"abcd"))
    eventually(lambda: any(call.step == "over" and call.member == "d" for call in middle.seen))
    assert "'d' was lost while the sites revealed" in sites.job.history(discarded=True)[0].discarded
    calls = (call for call in middle.seen if call.method == "FollowSum" and call.member == "d")
    assert sum(bool(call.first.seed) for call in calls) == 1
