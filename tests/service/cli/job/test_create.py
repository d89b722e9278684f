import dataclasses
import io
import re

import numpy as np
import pytest
import safetensors.numpy

from fedscaffold import JobNotFound, JobOptions
from fedscaffold._tooling import manifest_of

EVERY_OPTION = JobOptions(
    weighting="examples",
    manual=True,
    warm_start=True,
    seed=7,
    rounds=12,
    server_learning_rate=0.5,
    min_clients=4,
    fraction=0.75,
    quorum=3,
    round_timeout=90.0,
    accept_failures=False,
    max_attempts=2,
    presence_timeout=30.0,
    retire_after_rounds=6,
    weighted_eval_losses=False,
    keep_models=5,
    keep_best=("val:auc", "max"),
    max_update_norm=100.0,
    max_variate_norm=0.001,
    config={"lr": 0.1},
    corrected=("body.*", "scale", "w"),
    server_momentum=0.7,
    averaging=0.3,
    sums={"rows": (2,)},
    min_sum_sites=2,
    download_compression="int8",
    tolerance=1e-6,
    secure_aggregation=False,
)
OTHER_OPTIONS = JobOptions(
    server_optimizer="yogi",
    server_beta1=0.5,
    server_beta2=0.9,
    server_tau=0.1,
    sums={"n": ()},
    fixed_members=True,
    program="fit",
    secure_aggregation=False,
)
OTHER_FLAGS = """
    --server-optimizer Yogi --server-learning-rate 1
    --server-beta1 .5 --server-beta2 .9 --server-tau .1 --sums {"n":[]} --fixed-members
    --program fit
"""
EVERY_FLAG = """
    --algorithm SCAFFOLD --weighting examples --manual --warm-start --seed 7 --rounds 12
    --server-learning-rate .5 --min-clients 4 --fraction 0.75 --quorum 3 --round-timeout 90
    --no-accept-failures --max-attempts 2 --presence-timeout 30 --retire-after-rounds 6
    --no-weighted-eval-losses --keep-models 5 --keep-best val:auc:max --max-update-norm 100
    --max-variate-norm 1e-3 --config {"lr":0.1} --corrected w,body.* --corrected scale
    --server-momentum .7 --averaging .3 --sums {"rows":[2]} --min-sum-sites 2
    --download-compression int8 --tolerance 1e-6 --no-secure-aggregation
"""


@pytest.fixture
def model(cli):
    names = ["w", "w[0]", "alias", "body.0", "body.1", "bn.running_var", "scale"]
    np.savez("model.npz", **{name: np.ones(2) for name in names})
    return "model.npz"


def test_the_help_gives_the_defaults_of_the_options_that_have_one(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    help_text = cli("job", "create", "--help")
    defaults = dict(re.findall(r"--([a-z-]+) .*Default: (\S+)\.", help_text))
    expected = {"weighting": "auto", "seed": "0", "manual": "off", "accept-failures": "on"}
    assert expected.items() <= defaults.items()
    assert defaults.keys().isdisjoint({"rounds", "config", "secure-aggregation"})
    assert "Default" not in help_text.partition("--secure-aggregation")[2]


def test_every_option_has_a_flag(cli, coordinator, job_name, model):
    cli("job", "create", job_name, model, *EVERY_FLAG.split())
    assert coordinator.job(job_name).status().options == EVERY_OPTION
    cli("job", "create", f"{job_name}-2", model, *OTHER_FLAGS.split())
    assert coordinator.job(f"{job_name}-2").status().options == OTHER_OPTIONS
    for field in dataclasses.fields(JobOptions):
        assert field.name.replace("_", "-") in EVERY_FLAG + OTHER_FLAGS


def test_options_that_are_not_given_keep_their_defaults(cli, coordinator, job_name, model):
    cli("job", "create", job_name, model, "--algorithm", "fedavg")
    expected = JobOptions(algorithm="fedavg", secure_aggregation=False)  # there are no tokens
    assert coordinator.job(job_name).status().options == expected


def test_only_a_job_of_sums_alone_needs_no_file(cli, coordinator, job_name, site):
    sums = ("--sums", '{"n":[]}', "--min-clients", "3")
    for flags in ((), ("--rounds", "0"), sums):
        assert "give the model's FILE" in cli.error("job", "create", job_name, *flags)
    assert "has no model" in cli("job", "create", job_name, "--rounds", "0", *sums)
    for n, client in enumerate([site(name) for name in "abc"], 1):
        client.submit_sums({"n": n}, examples=1)
    assert coordinator.job(job_name).totals().sums["n"] == 6


def test_it_warns_that_masks_need_a_third_site(cli, job_name, model):
    def warning(name, flags):
        two = ("--site", "a", "--site", "b")
        return cli.run("job", "create", f"{job_name}-{name}", model, *two, *flags.split()).err

    assert "masks need 3 sites" in warning("two", "--secure-aggregation")
    assert not warning("three", "--secure-aggregation --site c")
    assert not warning("clear", "--no-secure-aggregation")


def test_flags_set_the_kinds_of_tensors(cli, coordinator, job_name, model, site):
    flags = "--manual --frozen body.* --frozen w[0] --buffer scale --tied alias=w"
    assert cli("job", "create", job_name, model, *flags.split()) == (
        f"Job {job_name} has 1 trainable tensor (2 values), 2 buffer tensors (4 values), "
        "3 frozen tensors (6 values), 1 tied name.\n"
    )
    client = site("a")
    coordinator.job(job_name).open_round()
    round = client.fetch_round()
    assert list(round.correction) == ["w"]
    assert round.weights["alias"] is round.weights["w"]
    frozen = {name for name, array in round.weights.items() if not array.flags.writeable}
    assert frozen == {"body.0", "body.1", "w[0]"}


def test_local_tensors_stay_out_of_the_job(cli, coordinator, job_name, model):
    cli("job", "create", job_name, model, "--local", "b*", "--local", "w[0]")
    job = coordinator.job(job_name)
    assert set(job.weights()) == {"w", "alias", "scale"}
    assert manifest_of(job).local == ("b*", "w[[]0]")


def test_initial_variates_come_from_a_file(cli, coordinator, job_name):
    np.savez("x.npz", w=np.zeros(2))
    np.savez("c.npz", w=[1.0, 2.0])
    cli("job", "create", job_name, "x.npz", "--initial-variates", "c.npz")
    assert coordinator.job(job_name).variates()["w"].tolist() == [1, 2]


def test_a_taken_name_needs_exist_ok(cli, job_name, model):
    cli("job", "create", job_name, model)
    assert "exists" in cli.error("job", "create", job_name, model)
    cli("job", "create", job_name, model, "--exist-ok")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--frozen head.*", "'head.*' matches no tensor"),
        ("--buffer w,scale", "repeat the flag"),
        ("--tied alias", "ALIAS=NAME"),
        ("--tied alias=nothing", "'nothing'"),
        ("--tied alias=w --tied alias=scale", "more than one"),
        ("--tied alias=w --local alias", "both or neither"),
        ("--keep-best auc", "METRIC:max"),
        ("--config lr=0.1", "not JSON"),
        ("--config [1]", "config must map"),
        ("--fraction 50", "at most 1"),
        ("--rounds -1", "rounds"),
        ("--server-learning-rate nan", "finite"),
        ("--algorithm fedprox", "'fedprox'"),
    ],
)
def test_a_bad_flag_is_named_and_creates_nothing(cli, coordinator, job_name, model, flags, cause):
    assert cause in cli.error("job", "create", job_name, model, *flags.split())
    with pytest.raises(JobNotFound):
        coordinator.job(job_name)


def layers(count):
    """In a module's order."""
    shapes = {"weight": (3, 3), "bias": (3,)}
    return {f"net.{n}.{part}": np.ones(shapes[part]) for n in range(count) for part in shapes}


def test_only_the_last_layer_of_a_file_is_corrected(cli, coordinator, job_name):
    np.savez("model.npz", **layers(3))
    assert "It corrects only 'net.2.*'" in cli("job", "create", job_name, "model.npz")
    assert set(coordinator.job(job_name).variates()) == {"net.2.weight", "net.2.bias"}
    for flag in ("--frozen", "--local"):
        assert "'net.1.*'" in cli("job", "create", job_name + flag, "model.npz", flag, "net.2.*")


def test_plain_arrays_are_corrected_whole(cli, coordinator, job_name):
    safetensors.numpy.save_file({"u": np.ones((3, 2)), "v": np.ones((2, 3))}, "m.safetensors")
    assert "corrects" not in cli("job", "create", job_name, "m.safetensors")
    assert set(coordinator.job(job_name).variates()) == {"u", "v"}


@pytest.mark.parametrize("file", ["model.safetensors", "sorted.npz"])
def test_a_file_without_an_order_needs_its_last_layer_named(cli, coordinator, job_name, file):
    safetensors.numpy.save_file(layers(11), "model.safetensors")
    np.savez("sorted.npz", **dict(sorted(layers(11).items())))
    assert "probably with --corrected 'net.10.*'" in cli.error("job", "create", job_name, file)
    cli("job", "create", job_name, file, "--corrected", "*")
    cli("job", "create", job_name, file, "--exist-ok")
    assert len(coordinator.job(job_name).variates()) == 22
    cli("job", "create", f"{job_name}-2", file, "--algorithm", "fedavg")


@pytest.mark.parametrize(
    ("typed", "expected"), [("", "2"), ("net.0.*, net.1.*", "01"), ("*", "012")]
)
def test_a_terminal_is_asked_for_it(cli, coordinator, job_name, monkeypatch, typed, expected):
    safetensors.numpy.save_file(layers(3), "model.safetensors")
    monkeypatch.setattr("sys.stdin", terminal := io.StringIO(f"{typed}\n"))
    terminal.isatty = lambda: True
    assert "[net.2.*]" in cli("job", "create", job_name, "model.safetensors")
    assert {name.split(".")[1] for name in coordinator.job(job_name).variates()} == set(expected)
