"""An operator who records all tries to read one site. That works in the clear, and only there.

The words are read here by masking.proto alone, with none of the product's code.
"""

import math

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import fedscaffold.sklearn
from fedscaffold import Evaluation
from fedscaffold.v1 import masking_pb2
from tests.support.serving import files_in, serving
from tests.support.waiting import eventually
from tests.system.masks.middle import Cut

pytestmark = pytest.mark.slow

both_ways = pytest.mark.parametrize("has_masks", [False, True], ids=["clear", "masked"])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """One whose files the test can read."""
    state_dir = tmp_path_factory.mktemp("operator") / "state"
    with serving(state_dir) as address:
        yield type("Service", (), {"address": address, "state_dir": state_dir})


def uploads_of(middle, member):
    calls = (call for call in middle.seen if call.method == "SubmitUpdate" and call.sent)
    return [call for call in calls if call.member == member]


def less_own_mask(middle, upload, dtype="<i8"):
    """The upload's words, less its site's own mask if any seed for that roster was revealed."""
    words, header = np.frombuffer(upload.sent, dtype), upload.first.words
    for call in middle.seen:
        said = call.first if call.method == "FollowSum" else None
        if (
            said
            and said.seed
            and (said.exchange_key, said.roster) == (header.exchange_key, header.roster)
        ):
            stream = Cipher(algorithms.AES(said.seed), modes.CTR(bytes(16))).encryptor()
            return words - np.frombuffer(stream.update(bytes(16 + words.nbytes))[16:], dtype)
    return words


def scale_of(middle, upload, piece=0):
    for call in middle.seen:
        if call.step == "mask" and call.answers[0].step.roster == upload.first.words.roster:
            entries = list(call.answers[1].entries)
    said = [masking_pb2.Statement.FromString(each.offer.statement) for each in entries]
    most = sum(e.weight * 2.0 ** s.bounds[piece] for e, s in zip(entries, said, strict=True))
    return 2.0 ** (math.frexp(most * 16 / 15)[1] - (min(said[0].bits[piece], 64) - 1))


def best_guess(middle, member, upload=-1):
    """Of the float64 values in a site's update, of weight 1 and from a model of zeros."""
    call = uploads_of(middle, member)[upload]
    if call.step != "words":
        return np.frombuffer(call.sent)
    return less_own_mask(middle, call) * scale_of(middle, call)


def likeness(guess, truth):
    return abs(np.corrcoef(np.ravel(guess), np.ravel(truth))[0, 1])


def assert_read_only_in_the_clear(guess, truth, has_masks):
    if has_masks:
        assert likeness(guess, truth) < 5 / math.sqrt(np.size(truth))
    else:
        assert_allclose(guess, truth, atol=1e-9)


@both_ways
def test_a_sites_update(masked, middle, service, has_masks):
    steps = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 4000)), strict=True))
    sites = masked({"w": np.zeros(4000)}, through=middle, rounds=1, secure_aggregation=has_masks)
    stored = {}
    middle.before = lambda call: stored.update(files_in(service.state_dir))
    for name in sites.join(*"abc"):
        sites.fetch(name).submit({"w": steps[name]}, lr_sum=1)
    sites.await_model(1)
    assert_read_only_in_the_clear(best_guess(middle, "a"), steps["a"], has_masks)
    stored.update(files_in(service.state_dir))
    traces = [sign * steps["a"][:4] for sign in (1, -1)]
    assert any(t.tobytes() in data for t in traces for data in stored.values()) != has_masks
    if has_masks:  # the store has the words as they came, and the same reading gives their sum
        assert any(uploads_of(middle, "a")[0].sent in data for data in stored.values())
        uploads = [uploads_of(middle, name)[0] for name in "abc"]
        words = sum(less_own_mask(middle, each) for each in uploads)
        assert_allclose(words * scale_of(middle, uploads[0]), sum(steps.values()), atol=1e-12)


@both_ways
def test_an_image_from_its_gradient(masked, middle, has_masks):
    """Where one image alone turns a unit on, it is the weights' gradient over the bias's."""
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(300, 64)), np.full(300, -6.0)
    images = {name: random.normal(size=(10 if name == "a" else 500, 64)) for name in "abc"}
    sites = masked(
        {"w": np.zeros((300, 65))}, through=middle, rounds=1, secure_aggregation=has_masks
    )
    for name in sites.join(*"abc"):
        is_on = images[name] @ weights.T + bias > 0
        gradient = is_on.T @ np.column_stack([images[name], np.ones(len(is_on))]) / len(is_on)
        sites.fetch(name).submit({"w": -0.1 * gradient}, lr_sum=0.1)
    sites.await_model(1)

    def images_in(gradient):
        rows = gradient[gradient[:, -1] != 0]
        errors = np.abs(rows[:, None, :-1] / rows[:, None, -1:] - images["a"]).max(2)
        return int((errors.min(0) < 1e-6).sum())

    found = images_in(best_guess(middle, "a").reshape(300, 65))
    assert found == 0 if has_masks else found >= 9
    assert images_in(sites.job.variates()["w"]) == 0


@both_ways
@pytest.mark.parametrize("fate", ["cut", "late"])
def test_an_upload_that_never_counted(masked, middle, has_masks, fate):
    steps = dict(zip("abcd", np.random.default_rng(0).normal(size=(4, 4000)), strict=True))
    options = {"rounds": 1, "quorum": 3, "round_timeout": 1, "secure_aggregation": has_masks}
    sites = masked({"w": np.zeros(4000)}, "abcd", through=middle, **options).join(*"abcd")

    def hold_back(call):
        if call.method == "SubmitUpdate" and call.member == "d" and call.sent:
            eventually(lambda: sites.job.status().model)
            if fate == "cut" and len(uploads_of(middle, "d")) == 1:
                raise Cut

    middle.before = hold_back
    sites.each(lambda c: sites.fetch(c.name).submit({"w": steps[c.name]}, lr_sum=1), "abcd")
    sites.await_model(1)
    assert sites.job.history()[0].counted == ["a", "b", "c"]
    assert_allclose(sites.job.weights()["w"], sum(steps[name] for name in "abc") / 3, atol=1e-12)
    guess = best_guess(middle, "d", 0)
    assert_read_only_in_the_clear(guess, steps["d"], has_masks)
    if has_masks:  # the shared masks of the first roster cancel, which leaves the sites' own
        first = [uploads_of(middle, name)[0] for name in "abcd"]
        assert len({each.first.words.roster for each in first}) == 1
        of_four = sum(less_own_mask(middle, each) for each in first) * scale_of(middle, first[0])
        assert_read_only_in_the_clear(of_four - 3 * sites.job.weights()["w"], steps["d"], True)


@both_ways
@pytest.mark.parametrize("form", ["lr_sum", "variate"])
def test_the_small_sites_gradient_from_the_two_sums(masked, has_masks, form):
    gradients = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 4000)), strict=True))
    sites = masked({"w": np.zeros(4000)}, rounds=1, secure_aggregation=has_masks).join(*"abc")
    for name, lr_sum in {"a": 0.1, "b": 2.0, "c": 2.0}.items():
        given = lr_sum if form == "lr_sum" else {"w": gradients[name]}
        sites.fetch(name).submit({"w": -lr_sum * gradients[name]}, **{form: given})
    sites.await_model(1)
    sums = [sites.job.weights()["w"], sites.job.variates()["w"]]
    assert_best_mix_is_it_only_in_the_clear(sums, gradients, has_masks)


def assert_best_mix_is_it_only_in_the_clear(sums, parts, has_masks):
    """Under masks, no mix of the sums is more like site a's part than the plain total is."""
    best = np.linalg.lstsq(np.transpose(sums), parts["a"], rcond=1e-9)[0] @ np.array(sums)
    if has_masks:
        assert likeness(best, parts["a"]) < likeness(sum(parts.values()), parts["a"]) + 0.05 < 0.7
    else:
        assert likeness(best, parts["a"]) > 0.95


@both_ways
def test_the_small_sites_gradient_from_the_sums_of_several_rounds(masked, has_masks):
    gradients = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 4000)), strict=True))
    sites, sums = masked({"w": np.zeros(4000)}, rounds=4, secure_aggregation=has_masks), []
    for model in (1, 2, 3):
        for name in sites.join(*"abc") if model == 1 else "abc":
            round, lr_sum = sites.fetch(name), 0.1 if name == "a" else 2.0
            step = -lr_sum * (gradients[name] + round.correction["w"])
            round.submit({"w": round.weights["w"] + step}, lr_sum=lr_sum)
        sites.await_model(model)
        sums += [sites.job.weights()["w"], sites.job.variates()["w"]]
    assert_best_mix_is_it_only_in_the_clear(sums, gradients, has_masks)


@both_ways
def test_the_gradient_of_the_one_site_with_another_optimizer(masked, has_masks):
    gradients = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 4000)), strict=True))
    sites = masked({"w": np.zeros(4000)}, rounds=1, secure_aggregation=has_masks).join(*"abc")
    steps = {name: -0.1 * g for name, g in gradients.items()} | {
        "a": -0.1 * np.sign(gradients["a"])
    }
    for name in "abc":
        sites.fetch(name).submit({"w": steps[name]}, variate={"w": gradients[name]})
    sites.await_model(1)
    sums = [sites.job.weights()["w"], sites.job.variates()["w"]]
    assert np.linalg.matrix_rank(sums, tol=1e-9) == (1 if has_masks else 2)
    if not has_masks:
        assert_allclose(
            3 * (sums[0] + 0.1 * sums[1]), steps["a"] + 0.1 * gradients["a"], atol=1e-12
        )


@both_ways
def test_a_sites_sums_and_scores(masked, middle, has_masks):
    secret = np.random.default_rng(0).normal(size=2000)
    options = {"rounds": 0, "sums": {"s": 2000}, "secure_aggregation": has_masks}
    sites = masked(through=middle, **options)

    def run(client):
        client.submit_sums({"s": secret * (client.name == "a")}, examples=50)
        result = Evaluation(loss=0, examples=50, sums={"s": -secret * (client.name == "a")})
        assert not list(client.rounds(evaluate=lambda _: result))

    sites.each(run, "abc")
    assert_allclose(sites.job.totals(0).sums["s"], -secret, atol=1e-15)
    calls = [call for call in middle.seen if call.member == "a"]
    wire = b"".join(each.SerializeToString() for call in calls for each in call.requests)
    assert [(sign * secret[:4]).tobytes() in wire for sign in (1, -1)] == [not has_masks] * 2
    if has_masks:
        for upload in uploads_of(middle, "a"):
            assert_read_only_in_the_clear(less_own_mask(middle, upload)[::2], secret, True)
        offers = [call.first.offer for call in middle.seen if call.step == "offer"]
        said = [masking_pb2.Statement.FromString(offer.statement) for offer in offers]
        assert len({(*each.bounds, *each.bits) for each in said}) == 1, "it shows who has zeros"


@both_ways
def test_a_sites_hessian(masked, middle, has_masks):
    random, columns = np.random.default_rng(0), [f"x{number}" for number in range(30)]
    tables = {n: pd.DataFrame(random.normal(size=(100, 30)), columns=columns) for n in "abc"}
    tables["a"]["x1"] = tables["a"]["x0"] + 0.01 * tables["a"]["x1"]

    def create(coordinator, name, **options):
        return fedscaffold.sklearn.create_job(
            coordinator, name, Ridge(), features=columns, **options
        )

    sites = masked(through=middle, create=create, secure_aggregation=has_masks)
    sites.each(lambda c: fedscaffold.sklearn.train(c, tables[c.name], tables[c.name]["x5"]), "abc")
    pooled = pd.concat(tables.values())
    rows = ((tables["a"] - pooled.mean()) / pooled.std(ddof=0)).to_numpy()
    secret = (rows.T @ rows)[0, 1:9]

    def holds_it(upload):
        """Whether any eight values in a row are the secret ones, at any scale."""
        is_masked = upload.step == "words"
        values = (
            less_own_mask(middle, upload).astype(float)
            if is_masked
            else np.frombuffer(upload.sent[: len(upload.sent) // 8 * 8])
        )
        windows = np.lib.stride_tricks.sliding_window_view(values, len(secret))
        with np.errstate(all="ignore"):
            return (np.abs(windows / windows[:, :1] - secret / secret[0]).max(1) < 1e-4).any()

    uploads = [each for each in uploads_of(middle, "a") if len(each.sent) % 8 == 0 or not has_masks]
    assert uploads
    assert any(map(holds_it, uploads)) != has_masks
