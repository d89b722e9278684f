"""`download_compression`: what is rounded, what travels, and that no cache changes a bit."""

import struct
from contextlib import ExitStack, closing

import ml_dtypes
import numpy as np
import pytest
import xxhash
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from fedscaffold import Coordinator, Evaluation, InvalidOption, InvalidRequest, InvalidUpdate
from fedscaffold._site.aggregation.clear.next_variate import NextVariate
from fedscaffold.v1 import aggregation_pb2 as pb
from fedscaffold_service import LocalService
from fedscaffold_service.cli.demo.digits import Digits
from fedscaffold_service.simulation import simulate
from tests.support.federation import Federation, descending, giving, returning, submit_anyway
from tests.support.proxy import Proxy
from tests.support.puppet import Puppet, open_channel
from tests.support.waiting import eventually

INT8 = {"download_compression": "int8"}
SIZE = 1024
WHOLE, PACKED = 4 * SIZE, SIZE + 4 * SIZE // 256
FORMS = ["lr_sum", "variate", "variate_delta"]


def f32(values):
    return np.asarray(values, np.float32)


def plain(size=SIZE, dtype=np.float32):
    return {"w": np.zeros(size, dtype)}


def every_kind():
    """Tensors that share a block, one that spans two, and one of every dtype and kind."""
    random = np.random.default_rng(0)
    shapes = {
        "small": ((7,), "f4"),
        "big": ((131_500,), "f4"),
        "running": ((5,), "f4"),
        "scalar": ((), "f4"),
        "empty": ((0, 3), "f4"),
        "double": ((3, 100), "f8"),
        "base": ((4,), "f4"),
        "half": ((300,), "f2"),
        "brain": ((9,), ml_dtypes.bfloat16),
    }
    weights = {name: random.normal(size=shape).astype(t) for name, (shape, t) in shapes.items()}
    return weights | {"count": np.array(3), "alias": weights["small"]}


KINDS = {"buffers": ["running"], "frozen": ["base"], "tied": {"alias": "small"}}


def noisy(name, form="lr_sum"):
    """A site whose gradient follows from its name, the round and the weights that it was sent."""

    def train(round):
        random, gradients = np.random.default_rng([ord(name), round.number]), {}
        for key, correction in round.correction.items():
            w = round.weights[key]
            gradients[key] = (random.normal(size=w.shape) + w).astype(correction.dtype)
            w -= (0.125 * (gradients[key] + correction)).astype(w.dtype)
        return round.submit(round.weights, **{form: 0.125 if form == "lr_sum" else gradients})

    return train


def run(sites, names, form="lr_sum"):
    """One round. Gives the bytes that each of its sites downloaded."""
    summary = sites.run_round({name: noisy(name, form) for name in names})
    return [summary.participants[name].bytes_down for name in names]


def bits(job):
    arrays = [job.weights(), job.variates(), *map(job.variates, sorted(job.status().members))]
    return [{name: array.tobytes() for name, array in each.items()} for each in arrays]


def levels(values):
    """For each element, the distance between two levels of its group."""
    return np.repeat(np.abs(values).reshape(-1, 256).max(axis=1), 256) / 127


def as_an_older_site(sites, name):
    """It says nothing of what it holds."""
    sites[name]._calls.aggregation.describe = lambda request: None


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_the_model_moves_by_the_servers_own_step_in_int8(federate, momentum):
    sites = federate(plain(dtype="f8"), server_learning_rate=0.5, server_momentum=momentum, **INT8)
    random, m = np.random.default_rng(0), 0
    for _ in range(3):
        x, steps = sites.job.weights()["w"], random.normal(size=(2, SIZE))
        sites.run_round({"a": returning(x + steps[0]), "b": returning(x + steps[1])})
        m = momentum * m + steps.mean(axis=0)
        taken = (sites.job.weights()["w"] - x) / levels(0.5 * m)
        assert_allclose(taken, taken.round(), atol=1e-4)
        assert 0.9 < np.abs(taken - 0.5 * m / levels(0.5 * m)).max() < 1.0001


def test_a_step_below_one_level_counts_on_average_and_rounds_by_the_seed_and_the_round(federate):
    step = np.tile([127] + [0.25] * 255, 1024)

    def steps_taken(seed):
        sites = federate(plain(step.size), seed=seed, **INT8)
        for _ in range(2):
            sites.run_round(
                {"a": lambda r: submit_anyway(r, {"w": r.weights["w"] + f32(step)}, lr_sum=1)}
            )
        models = [sites.job.weights(number)["w"] for number in range(3)]
        return np.diff(models, axis=0)[:, step < 1].round().reshape(4, -1)  # two blocks a round

    taken = steps_taken(2**64 - 1)
    assert_allclose(taken.mean(axis=1), 0.25, atol=0.006)
    assert_array_equal(taken, steps_taken(2**64 - 1))
    assert_allclose(np.corrcoef([*taken, *steps_taken(0)]), np.eye(8), atol=0.015)


def test_all_sites_train_with_one_rounded_c_and_the_service_takes_that_one_out_again(federate):
    sites = federate(plain(dtype="f8"), **INT8).join("a", "b", "c")
    as_an_older_site(sites, "c")
    run(sites, "abc")
    x, c, used = sites.job.weights()["w"], sites.job.variates()["w"], []
    gradients = np.random.default_rng(1).normal(size=(3, SIZE))
    sites.job.open_round()
    for name, gradient in zip("abc", gradients, strict=True):
        round = sites.fetch(name)
        used.append(round.correction["w"] + sites.job.variates(name)["w"])
        descending(lambda w, gradient=gradient: gradient)(round)
    assert_array_equal(sites.job.variates()["w"], c)
    sites.job.close_round()

    assert_allclose(used[1:], [used[0]] * 2, atol=1e-14)
    assert 0.9 < (np.abs(used[0] - c) / levels(c)).max() < 1.0001
    assert_allclose([sites.job.variates(name)["w"] for name in "abc"], gradients, atol=1e-13)
    assert_allclose(sites.job.variates()["w"], gradients.mean(axis=0), atol=1e-13)
    d = -0.1 * (gradients.mean(axis=0) + used[0] - c)
    assert (np.abs(sites.job.weights()["w"] - x - d) < 1.0001 * levels(d)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("lr_sum", {"warm_start": True, "averaging": 0.5}),
        ("variate", {"server_optimizer": "adam", "server_learning_rate": 0.1}),
        ("variate_delta", {"server_momentum": 0.5}),
        ("lr_sum", {"corrected": ["small", "half"]}),
        ("variate", {"corrected": ["double"]}),
        ("lr_sum", {"algorithm": "fedavg"}),
    ],
)
def test_sites_that_keep_nothing_end_on_the_same_bits(federate, caplog, form, options):
    keeping, forgetful, older = (
        federate(every_kind(), **KINDS, **options, **INT8).join(*"abc") for _ in range(3)
    )
    for name in "abc":
        as_an_older_site(older, name)
    for names in ("abc", "ab", "a", "abc"):
        kept = run(keeping, names, form)
        whole = run(forgetful.join(*names), names, form)
        run(older, names, form)
    assert bits(keeping.job) == bits(forgetful.job) == bits(older.job)
    assert kept[0] < 0.3 * whole[0]
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("form", FORMS)
def test_a_site_works_out_its_variate_from_any_update(federate, compression, form):
    weights = every_kind()
    sites = federate(weights, compression=compression, **KINDS, **INT8)
    trainable = ("small", "big", "scalar", "double", "half", "brain")
    packed = sum(weights[n].size + 4 * -(-weights[n].size // 256) for n in trainable)
    buffers = weights["running"].nbytes + weights["count"].nbytes
    run(sites, "ab", form)
    for _ in range(2):
        assert run(sites, "ab", form) == [2 * packed + buffers] * 2


def test_a_site_works_out_its_variate_with_a_learning_rate_for_each_tensor(federate):
    def train(round):
        round.weights["w"] -= f32(np.arange(SIZE) / 7)
        return submit_anyway(round, round.weights, lr_sum={"w": 0.3, "idle": 0})

    sites = federate(plain() | {"idle": np.ones(SIZE, np.float32)}, **INT8)
    run(sites, "ab")
    sites.run_round({"a": train})
    assert run(sites, "a") == [4 * PACKED]


@pytest.mark.parametrize(
    ("keep_models", "missed", "model"),
    [(3, 0, PACKED), (3, 2, 3 * PACKED), (9, 3, WHOLE), (1, 0, PACKED), (1, 1, WHOLE)],
)
def test_a_site_that_missed_rounds_gets_the_kept_steps_if_they_are_smaller_than_the_model(
    federate, keep_models, missed, model
):
    sites = federate(plain(), keep_models=keep_models, **INT8)
    assert run(sites, "ab") == [WHOLE + PACKED] * 2
    for _ in range(missed):
        run(sites, "b")
    round = sites.invite("a")
    assert_equal(round.weights, sites.job.weights())
    noisy("a")(round)
    assert sites.job.close_round().participants["a"].bytes_down == model + PACKED


def test_a_restarted_site_downloads_everything_once(federate):
    sites = federate(plain(), **INT8)
    run(sites, "ab")
    assert run(sites.join("a"), "ab") == [2 * WHOLE + PACKED, 2 * PACKED]
    assert run(sites, "ab") == [2 * PACKED] * 2


def test_an_update_that_did_not_count_leaves_the_site_its_old_variate(federate):
    sites, unhurt = federate(plain(), **INT8), federate(plain(), **INT8)
    for _ in range(2):
        run(sites, "ab")
    giving("variate", 9)(sites.invite("a"))
    sites.job.abort_round()
    assert run(sites, "ab") == [PACKED, 2 * PACKED]
    for _ in range(3):
        run(unhurt, "ab")
    assert bits(sites.job) == bits(unhurt.job)


@pytest.mark.parametrize("initial", [None, 0.5])
def test_a_member_that_enrolls_anew_drops_the_variate_that_it_kept(federate, initial):
    variates = initial and {"w": np.full(SIZE, initial)}
    sites = federate(plain(), initial_variates=variates, **INT8)
    run(sites, "ab")
    sites.job.evict("a")
    sites.job.enroll("a")
    c, correction = sites.job.variates()["w"], sites.invite("a").correction["w"]
    assert (np.abs(correction + (initial or 0) - c) < 1.001 * levels(c)).all()


@pytest.mark.parametrize("model", [0, 1, 3])
def test_after_a_rollback_sites_take_the_old_model_and_drop_their_variates(federate, model):
    sites = federate(plain(), keep_models=9, server_momentum=0.5, **INT8)
    for _ in range(3):
        run(sites, "abc")
    sites.job.rollback(model)
    round = sites.invite("a")
    assert_equal(round.weights, sites.job.weights(model))
    assert not round.correction["w"].any()
    noisy("a")(round)
    assert sites.job.close_round().participants["a"].bytes_down == WHOLE + PACKED
    round = sites.invite("b")
    assert_equal(round.weights, sites.job.weights())
    noisy("b")(round)
    sites.job.close_round()
    assert run(sites, "ab") == [3 * PACKED, 2 * PACKED]


def test_a_fork_may_turn_it_on(federate):
    sites = federate(plain())
    assert run(sites, "a") == [2 * WHOLE]
    fork = Federation(sites.address, sites.job.fork(f"{sites.job.name}-fork", **INT8))
    with closing(fork):
        assert [run(fork, "a"), run(fork, "a")] == [[WHOLE + PACKED], [2 * PACKED]]


def test_a_restart_of_the_service_in_mid_round_changes_no_bit_and_no_download(federate, tmp_path):
    options = {"server_momentum": 0.5, **INT8}
    unhurt = federate(plain(), **options)
    with ExitStack() as stack:
        service = stack.enter_context(LocalService(tmp_path))
        proxy = stack.enter_context(Proxy(service.address))
        coordinator = stack.enter_context(Coordinator(proxy.address))
        job = coordinator.create_job("j", plain(), manual=True, **options)
        sites = Federation(proxy.address, job)
        stack.callback(sites.close)
        run(sites, "abc")
        job.open_round()
        noisy("a")(sites.fetch("a"))
        fetched = sites.fetch("b")
        service.close()
        host, port = stack.enter_context(LocalService(tmp_path)).address.split(":")
        proxy.upstream = host, int(port)
        noisy("b")(fetched)
        noisy("c")(sites.fetch("c"))
        job.close_round()
        assert run(sites, "abc") == [2 * PACKED] * 3
        for _ in range(3):
            run(unhurt, "abc")
        assert bits(job) == bits(unhurt.job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("direction", "after"), [("down", 100_000), ("down", 400_000), ("up", 100_000)]
)
def test_a_transfer_that_breaks_changes_no_bit(federate, service, direction, after):
    unhurt, job = (federate(plain(300_000), **INT8) for _ in range(2))
    with Proxy(service.address) as proxy:
        job.address = proxy.address
        run(job, "a")
        fault = proxy.arm("cut", direction, after)
        run(job, "a")
        assert fault.struck
        assert run(job, "a") == [run(unhurt, "a") for _ in range(3)][-1]
    assert bits(job.job) == bits(unhurt.job)


def test_a_site_whose_kept_model_is_damaged_says_so_and_downloads_it_whole(federate, caplog):
    sites = federate(plain(), **INT8)
    run(sites, "a")
    sites["a"]._calls.aggregation._model._model["w"][5] += 1
    assert_equal(sites.invite("a").weights, sites.job.weights())
    assert "downloads them whole" in caplog.text


def test_a_site_whose_arithmetic_differs_downloads_its_variate(federate, monkeypatch):
    sites = federate(plain(), **INT8)
    monkeypatch.setattr(NextVariate, "_made_from", lambda *_: 1.0)
    run(sites, "a")
    assert run(sites, "a") == [WHOLE + 2 * PACKED]


def test_steps_too_small_for_16_bits_add_up_at_the_site_too(federate):
    def train(round):
        return submit_anyway(round, {"w": round.weights["w"] + np.float16(1)}, lr_sum=1)

    sites = federate({"w": np.ones(SIZE, np.float16)}, server_learning_rate=2**-12, **INT8)
    for _ in range(4):
        summary = sites.run_round({"a": train})
    assert summary.participants["a"].bytes_down == 2 * PACKED
    assert_array_equal(sites.invite("a").weights["w"], np.float16(1 + 2**-10))


def test_rounding_never_takes_a_weight_out_of_its_dtypes_range(federate):
    x = np.float16([0] + [65280] * 255)
    sites = federate({"w": x}, **INT8)
    sites.run_round({"a": returning(65504)})  # a level is 516, and most steps are 224
    assert set(sites.job.weights()["w"][1:]) == {65280, 65504}
    assert_equal(sites.invite("a").weights, sites.job.weights())


def test_what_int8s_scales_cannot_hold_is_refused(federate):
    sites = federate(**INT8)
    round = sites.invite("a")
    with pytest.raises(InvalidUpdate, match="'w' has moved too far for download_compression"):
        returning(1e39)(round)
    with pytest.raises(InvalidUpdate, match=r"variate of tensor 'w' is .* beyond 8.5e\+37"):
        giving("variate", 1e39)(round)
    with pytest.raises(InvalidRequest, match=r"beyond 8.5e\+37"):
        federate(initial_variates={"w": np.full(3, 1e39)}, **INT8)


def test_sampled_sites_evaluate_the_last_model_and_the_average_as_the_service_has_them(federate):
    options = {"manual": False, "rounds": 4, "fraction": 0.5, "averaging": 0.5}
    sites, seen = federate(plain(), **options, **INT8).join("a", "b"), []
    for number in range(1, 5):
        (name,) = waiting_for(sites.job, number)
        noisy(name)(sites.fetch(name))

    def evaluate(weights):
        seen.append(weights)
        return Evaluation(loss=0, examples=1)

    for name in "ab":
        assert list(sites[name].rounds(evaluate=evaluate)) == []
    assert_equal(seen, [sites.job.weights("average"), sites.job.weights()] * 2)


def waiting_for(job, number):
    eventually(lambda: (s := job.status()).model == number - 1 and s.waiting_for)
    return job.status().waiting_for


def test_the_option_is_fixed_and_takes_only_int8(federate):
    with pytest.raises(InvalidOption, match="int8"):
        federate(download_compression="bfloat16")
    with pytest.raises(InvalidOption, match="download_compression"):
        federate().job.configure(**INT8)


def test_changes_are_laid_out_as_the_proto_says(federate, service):
    sites = federate({"count": np.array(5), "w": f32([1, 2])}, **INT8)

    def train(round):
        weights = {"count": np.array(6), "w": f32([128, -125])}
        return round.submit(weights, variate={"w": f32([-254, 0])})

    def digest(*values):
        return xxhash.xxh3_128_digest(struct.pack("<2f", *values))

    sites.run_round({"a": train})
    sites.job.open_round()
    with open_channel(service.address) as channel:
        site = Puppet(channel, sites.job.name, "a")
        held = pb.Holdings(model=digest(1, 2), variates=[b"other", digest(-254, 0)])
        first, *rest = site.stub.FetchRound(pb.FetchRoundRequest(**site.addressing, holdings=held))
    data = b"".join(part.chunk for part in rest)
    scale, *step, count, c_scale, c_0, c_1 = struct.unpack("<f2bqf2b", data)
    x = f32([1, 2]) + f32(scale) * f32(step)
    assert (step, count, c_0, c_1) == ([127, -127], 6, -127, 0)
    assert (scale, c_scale) == pytest.approx((1, 2))
    assert first.header.changes == pb.Changes(
        steps=1, model=digest(*x), held_variate=digest(-254, 0)
    )


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "int8"])
def test_training_still_reaches_the_optimum(federate, compression):
    """It would not if each site's c − c_i, which does not vanish there, were what was rounded."""
    curvatures, centres = np.random.default_rng(0).uniform(0.5, 2, (2, 2, 300))
    trainers = {
        name: descending(lambda w, a=a, b=b: a * (w - b), steps=10)
        for name, a, b in zip("ab", curvatures, centres, strict=True)
    }
    sites = federate(plain(300, "f8"), compression=compression, **INT8)
    for _ in range(30):
        sites.run_round(trainers)
    optimum = np.average(centres, axis=0, weights=curvatures)
    assert_allclose(sites.job.weights()["w"], optimum, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_digits_come_within_2e_5_of_their_pooled_optimum_with_int8_both_ways():
    digits = Digits.load()
    optimum = digits.optimum()

    def site(client, own):
        for round in client.rounds():
            descending(own.gradient, steps=20)(round)

    def distance(weights):
        return {"distance": np.linalg.norm(weights["w"] - optimum) / np.linalg.norm(optimum)}

    settings = {"int8": {"compression": "int8", "rounds": 400, **INT8}}
    usual = {"evaluate": distance, "seeds": 1, "baselines": (), "progress": False}
    (run,) = simulate({"w": 0 * optimum}, site, digits.split(), settings, **usual).runs
    assert run.results["last"]["distance"] < 2e-5
