"""What holds under Lightning's trainer and Hugging Face's alike."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import default_collate

import fedscaffold.torch
from fedscaffold import InvalidRequest, WrongState
from tests.sdk.trainers.sites import (
    ROWS,
    LightningSite,
    Network,
    ScriptedClient,
    TransformersSite,
    assert_same_model,
)
from tests.support.federation import giving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("Site", [LightningSite, TransformersSite]),
    pytest.mark.filterwarnings("error:the gradients look clipped", "error:.*changed outside"),
]

FIXED_BATCHES = {
    "epochs": {"epochs": 2},
    "steps": {"steps": 3},
    "steps past an epoch": {"steps": 9},
    "accumulated epochs": {"epochs": 1, "accumulate": 3},
    "accumulated steps": {"steps": 3, "accumulate": 2},
    "bfloat16": {"steps": 3, "bfloat16": True},
    "a schedule by epochs": {"epochs": 2, "schedule": "by epoch"},
    "a schedule by a metric": {"epochs": 1, "schedule": "plateau"},
}
OTHER_BATCHES = {
    "shuffled, with dropout": {"steps": 5, "shuffle": True, "dropout": 0.3},
    "a stream": {"steps": 5, "stream": True},
}


def trained_alone(Site, settings, rounds):
    longer = {key: settings[key] * rounds for key in ("steps", "epochs") if key in settings}
    site = Site(**settings | longer)
    site.alone()
    return site


@pytest.fixture
def rates():
    """The learning rate of each step that any optimizer takes."""
    seen = []
    with register_optimizer_step_pre_hook(lambda o, *_: seen.append(o.param_groups[0]["lr"])):
        yield seen


@pytest.mark.parametrize("case", FIXED_BATCHES | OTHER_BATCHES)
def test_a_lone_site_equals_the_trainer_run_alone_for_as_long(lone_job, Site, case):
    settings = (FIXED_BATCHES | OTHER_BATCHES)[case]
    alone = trained_alone(Site, settings, 4)
    job = lone_job(site := Site(**settings), 4)
    assert site.network.batches == alone.network.batches
    assert_same_model(job.weights(), alone.model)
    assert_same_model(site.model.state_dict(), alone.model)


@pytest.mark.parametrize("case", FIXED_BATCHES)
def test_so_does_one_that_restarts(federate, Site, case):
    settings = FIXED_BATCHES[case]
    alone, sites = trained_alone(Site, settings, 4), federate(Site(**settings).model, rounds=4)
    for rounds in 1, 2, 1:
        with ScriptedClient(sites, ["train"] * rounds) as client:
            Site(**settings).join(client, state_dir="state")
    assert_same_model(sites.job.weights(), alone.model)


def test_each_round_draws_new_batches(lone_job, Site):
    lone_job(site := Site(steps=3, shuffle=True), 4)
    assert len({tuple(batch) for batch in site.network.batches}) == 12


@pytest.mark.parametrize(("settings", "steps"), [({"steps": 3}, 3), ({"epochs": 1}, 7)])
def test_the_schedule_follows_the_rounds_number(federate, rates, Site, settings, steps):
    trained_alone(Site, settings, 4)
    by_round = [rates[start:end] for start, end in pairwise(range(0, 5 * steps, steps))]
    rates.clear()
    site = Site(**settings)
    sites = federate(site.model, rounds=4, weighting="uniform")
    script = ["discard", "train", lambda: sites.set_variate("b", 0), "train", "discard", "train"]
    with ScriptedClient(sites, script) as client:
        site.join(client)
    assert rates == pytest.approx([rate for i in (0, 0, 2, 3, 3) for rate in by_round[i]])


@pytest.mark.parametrize("total", [3, 6])
def test_the_schedule_follows_a_change_in_the_jobs_length(federate, rates, Site, total):
    trained_alone(Site, {"steps": 3}, total)
    expected, site = rates[6:], Site(steps=3)
    rates.clear()
    sites = federate(site.model, rounds=4)
    script = ["train"] * total
    script.insert(2, lambda: sites.job.configure(rounds=total))
    with ScriptedClient(sites, script) as client:
        site.join(client)
    assert rates[6:] == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{"epochs": 1}, {"steps": 5, "stream": True}])
def test_a_job_without_a_length_trains_until_it_ends(federate, Site, settings):
    settings = settings | {"schedule": "constant"}
    alone, site = trained_alone(Site, settings, 3), Site(**settings)
    sites = federate(site.model)
    with ScriptedClient(sites, ["train"] * 3) as client:
        site.join(client)
    assert_same_model(sites.job.weights(), alone.model)


def test_a_warm_start_leaves_the_whole_schedule_for_the_rounds(lone_job, rates, Site):
    trained_alone(Site, {"steps": 3}, 2)
    expected = rates[:3] + rates
    rates.clear()
    lone_job(Site(steps=3), 2, {"warm_start": True})
    assert rates == pytest.approx(expected)


def test_a_schedule_by_a_metric_outlasts_a_change_in_the_jobs_length(federate, Site):
    settings = FIXED_BATCHES["a schedule by a metric"]
    alone, site = trained_alone(Site, settings, 4), Site(**settings)
    sites = federate(site.model, rounds=3)
    script = ["train", "train", lambda: sites.job.configure(rounds=4), "train", "train"]
    with ScriptedClient(sites, script) as client:
        site.join(client, state_dir="state")
    assert_same_model(sites.job.weights(), alone.model)


def test_a_schedule_that_cannot_be_restored_says_so(federate, Site):
    site = Site(epochs=1, schedule="plateau")
    sites = federate(site.model, rounds=2)
    sites.set_variate("b", 0)
    with ScriptedClient(sites, ["train"]) as client, pytest.warns(match="starts afresh"):
        site.join(client)


def test_the_variate_is_the_mean_gradient_before_clipping(federate, Site):
    site = Site(steps=1, accumulate=2, clip=1e-3, schedule="constant")
    sites = federate(site.model, rounds=2, corrected=["*"])
    sites.run_round({"b": giving("variate", 100.0)})
    with ScriptedClient(sites, ["train"]) as client:
        site.join(client, proximal=0.1)
    network = Network()
    for rows in ROWS[4:6], ROWS[6:8]:  # round 2's batches
        (network(**default_collate(rows))["loss"] / 2).backward()
    variates = sites.job.variates("a")
    for name, parameter in network.named_parameters():
        variate = variates.get(name, variates.get(f"network.{name}"))
        torch.testing.assert_close(torch.from_numpy(variate), parameter.grad)


def test_validation_is_the_evaluation_and_logged_values_are_the_metrics(lone_job, Site):
    site = Site(epochs=1)
    model = copy.deepcopy(site.model)
    job = lone_job(site, 2, {"keep_models": 3})
    network = getattr(model, "network", model).eval()
    assert [evaluation.model for evaluation in job.evaluations()] == [0, 1, 2]
    for evaluation in job.evaluations():
        fedscaffold.torch.load(model, job.weights(evaluation.model))
        loss = network(**default_collate(ROWS))["loss"].item()
        assert (evaluation.loss, evaluation.examples) == (pytest.approx(loss, rel=1e-5), 14)
    for summary in job.history():
        assert summary.participants["a"].examples == 14
        assert summary.metrics["loss"] > 0
        assert not any("val" in name for name in summary.metrics)


def test_a_model_left_in_eval_mode_trains_its_batch_norm(lone_job, Site):
    site = Site(steps=3)
    site.model.eval()
    lone_job(site, 2)
    assert site.network.layers[1].num_batches_tracked == 6


def test_a_trainer_that_has_run_before_trains_every_round(lone_job, Site):
    site = Site(steps=3, validate=False)
    site.alone()
    lone_job(site, 2)
    job = lone_job(site, 2)
    assert len(site.network.batches) == 3 + 6 + 6
    assert all(summary.participants["a"].update_norm > 0 for summary in job.history())


def test_local_tensors_outlast_a_restart(federate, Site):
    alone = trained_alone(Site, {"steps": 3}, 2)
    sites = federate(Site(steps=3).model, rounds=2, local=["*layers.1.*"])
    for _ in range(2):
        with ScriptedClient(sites, ["train"]) as client:
            (site := Site(steps=3)).join(client, state_dir="state")
    assert_same_model(site.model.state_dict(), alone.model)


@pytest.mark.parametrize("coordinators", [torch.ones(1), None])
def test_a_sites_class_weights_outlast_rounds_and_restarts(federate, Site, coordinators):
    def site(weight):
        made = Site(steps=1)
        made.network.criterion = torch.nn.BCEWithLogitsLoss(pos_weight=weight)
        return made

    sites = federate(site(coordinators).model, manual=False, min_clients=1, rounds=1)
    for rounds in 1, 2:
        sites.job.configure(rounds=rounds)
        (own := site(torch.tensor([5.4]))).join(sites.join("a")["a"], state_dir="state")
        assert own.network.criterion.pos_weight == 5.4


def test_an_error_submits_nothing_and_leaves_the_trainer_usable(federate, Site):
    def fail_on_the_second_batch(network, *_):
        if len(network.batches) == 2:
            raise ZeroDivisionError

    site = Site(steps=3, validate=False)
    sites = federate(site.model, rounds=1)
    with (
        site.network.register_forward_hook(fail_on_the_second_batch),
        ScriptedClient(sites, ["train"]) as client,
        pytest.raises(ZeroDivisionError),
    ):
        site.join(client)
    assert sites.job.status().submitted == 0
    sites.job.abort_round()
    with ScriptedClient(sites, ["train"]) as client:
        site.join(client)
    assert sites.job.status().model == 1
    assert site.network.batches[2:] == [[0, 1], [2, 3], [4, 5]]


def test_a_site_that_joins_a_finished_job_gets_its_model(lone_job, service, Site):
    job = lone_job(Site(steps=3), 1)
    with fedscaffold.Client(service.address, job=job.name, name="a") as client:
        (late := Site(steps=3)).join(client)
    assert late.network.batches == []
    assert_same_model(job.weights(), late.model)


def test_a_client_is_needed(Site):
    with pytest.raises(InvalidRequest, match="needs a Client, not a NoneType"):
        Site(steps=1).join(None)


@pytest.mark.parametrize("validate", [True, False])
def test_a_site_ends_with_its_own_batch_norm_statistics(federate, Site, validate):
    site = Site(epochs=1, validate=validate)
    sites = federate(site.model, manual=False, rounds=1, min_clients=2).join("a", "b")
    (mean,) = (name for name in sites.job.weights() if name.endswith("running_mean"))

    def other_site():
        for round in sites["b"].rounds():
            round.weights[mean] += 50
            round.submit(round.weights, variate=round.correction, examples=14)

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(other_site)
        site.join(sites["a"])
        other.result()
    own = trained_alone(Site, {"epochs": 1}, 1).model.state_dict()[mean]
    shared = {name: torch.from_numpy(array) for name, array in sites.job.weights().items()}
    torch.testing.assert_close(shared[mean], (own + 50) / 2)
    torch.testing.assert_close(site.model.state_dict()[mean], own)
    if validate:
        shown, batch = sites.job.evaluations()[-1].members["a"], default_collate(ROWS)
        own_loss = site.network.eval()(**batch)["loss"].item()
        site.model.load_state_dict(shared)
        assert shown.loss == pytest.approx(site.network(**batch)["loss"].item(), rel=1e-5)
        assert shown.metrics["own_statistics/loss"] == pytest.approx(own_loss, rel=1e-5)


@pytest.mark.parametrize("rounds_left", [0, 1])
def test_a_restart_without_the_local_tensors_is_refused(lone_job, service, Site, rounds_left):
    job = lone_job(Site(steps=3), 1, {"local": ["*layers.1.*"]})
    job.configure(rounds=1 + rounds_left)
    client = fedscaffold.Client(service.address, job=job.name, name="a")
    with client, pytest.raises(WrongState, match="has no state_dir"):
        Site(steps=3, validate=False).join(client)
