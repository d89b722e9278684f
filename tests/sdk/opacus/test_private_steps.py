import contextlib
import math

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.schedulers import ExponentialGradClip
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from fedscaffold import InvalidRequest, PolicyRefusal
from fedscaffold.opacus import Budget, _batches, _private_steps
from fedscaffold.torch import train
from tests.sdk.opacus.private_site import DATA, PrivateSite, by_hand, network
from tests.sdk.torch.slope import DEVICE, assert_filled


def clipping(mode, bound):
    return {
        "flat": {"max_grad_norm": bound},
        "per layer": {"clipping": "per_layer", "max_grad_norm": [bound, bound]},
        "ghost": {"grad_sample_mode": "ghost", "max_grad_norm": bound},
    }[mode]


MODES = ["flat", "per layer", "ghost"]
# Both labels of one input: at zero weights, the gradients cancel.
BALANCED = [(torch.ones(4, 2).double(), torch.tensor([0, 1, 0, 1]))]


@pytest.mark.parametrize("mode", MODES)
def test_the_correction_is_added_after_clipping(federate, mode):
    sites = federate(network()).make_correction_one()
    PrivateSite(noise_multiplier=0, **clipping(mode, 0.01)).round(sites, None, BALANCED)
    assert_filled(sites.job.weights(), -0.1)


@pytest.mark.parametrize("physical", [4, 3])
@pytest.mark.parametrize("mode", MODES)
def test_without_noise_or_clipping_a_private_run_is_the_plain_one(
    federate, tmp_path, mode, physical
):
    sites = federate(network(), weighting="uniform").make_correction_one()
    site = PrivateSite(
        noise_multiplier=0, momentum=0.9, poisson_sampling=False, **clipping(mode, 1e9)
    )
    with BatchMemoryManager(
        data_loader=site.loader, max_physical_batch_size=physical, optimizer=site.optimizer
    ) as batches:
        for _ in range(2):
            run = site.round(sites, site.budget(tmp_path / "ledger", math.inf), batches)
    private = sites.job.weights(), sites.job.variates("a")
    assert run.steps == 4

    model = network()
    sites = federate(model).make_correction_one()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        with sites.torch_round(model, optimizer):
            for x, y in DataLoader(DATA, batch_size=4):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
                optimizer.step()
    torch.testing.assert_close(
        private, (sites.job.weights(), sites.job.variates("a")), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("mode", MODES)
def test_the_weights_and_the_variate_hold_the_same_noise(federate, mode, momentum):
    """Were either un-noised, or noised apart, the two together would reveal more than one."""
    model = nn.Linear(2, 1000, dtype=torch.float64, device=DEVICE)
    sites = federate(model)
    start = sites.job.weights()["weight"]
    site = PrivateSite(model, noise_multiplier=400, momentum=momentum, **clipping(mode, 0.01))
    site.round(sites, None, BALANCED)
    variate = sites.job.variates("a")["weight"]
    assert variate.std() == pytest.approx(400 * site.optimizer.max_grad_norm / 4, rel=0.15)
    np.testing.assert_allclose(sites.job.weights()["weight"], start - 0.1 * variate, atol=1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_logical_steps_count_and_empty_ones_too(federate, tmp_path, monkeypatch, mode):
    sites = federate(network())
    site = PrivateSite(data=TensorDataset(*DATA[:8]), **clipping(mode, 1.0))
    monkeypatch.setattr(_batches.secrets, "token_bytes", np.random.default_rng(3).bytes)
    sizes = []
    with BatchMemoryManager(
        data_loader=site.loader, max_physical_batch_size=1, optimizer=site.optimizer
    ) as loader:
        batches = (sizes.append(len(x)) or (x, y) for _ in range(4) for x, y in loader)
        run = site.round(sites, site.budget(tmp_path / "ledger"), batches)
    assert 0 in sizes
    assert len(sizes) > run.steps == 16
    assert sites.summary.participants["a"].privacy.epsilon == by_hand((2, 16))


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_script_with_a_fixed_seed_repeats_neither_noise_nor_batches(federate, own_generator):
    sites = federate(network())
    noises, samples = [], []
    for _ in range(2):
        torch.manual_seed(0)
        generator = torch.Generator(DEVICE).manual_seed(0) if own_generator else None
        site = PrivateSite(noise_generator=generator)
        with train(sites.invite(), site.model, site.optimizer):
            samples.append(list(site.loader.batch_sampler) + list(site.loader.batch_sampler))
            torch.manual_seed(0)
            site.epoch(BALANCED)
            noises.append(next(site.model.parameters()).tolist())
        sites.job.abort_round()
        assert site.optimizer.generator is generator
    assert noises[0] != noises[1]
    assert samples[0] != samples[1]


def test_the_noise_has_more_entropy_than_a_seed(monkeypatch):
    monkeypatch.setattr(_private_steps.secrets, "randbits", lambda bits: 1)
    generators = [_private_steps.secret_generator(torch.device("cpu")) for _ in range(2)]
    first, second = (torch.randn(2000, generator=g, dtype=torch.float64) for g in generators)
    assert not (first == second).any()
    assert first.std().item() == pytest.approx(1, abs=0.15)


def test_grad_scaler_is_refused(federate):
    sites = federate(network())
    site, scaler = PrivateSite(), torch.amp.GradScaler(DEVICE.type)

    def scaled_step():
        scaler.scale(site.model(BALANCED[0][0].to(DEVICE)).sum()).backward()
        scaler.step(site.optimizer)

    block = sites.torch_round(site.model, site.optimizer)
    with pytest.raises(InvalidRequest, match="GradScaler"), block:
        scaled_step()


@pytest.mark.parametrize("name", ["last_input", "class_weights"])  # the second is the site's own
def test_a_buffer_that_follows_the_data_does_not_leave(federate, name):
    model = nn.Sequential(network())
    model.register_buffer(name, torch.zeros(2, dtype=torch.float64, device=DEVICE))

    def remember(module, inputs):
        module.get_buffer(name).copy_(inputs[0][0])

    model.register_forward_pre_hook(remember)
    sites = federate(model)
    with pytest.raises(InvalidRequest, match=f"'{name}' changed without noise"):
        PrivateSite(model).round(sites, None, BALANCED)
    assert sites.job.status().submitted == 0


def test_a_local_parameter_must_be_noised_too(federate):
    model = nn.Sequential(network(), network())
    sites = federate(model, local=["1.*"])
    site = PrivateSite(model)
    del site.optimizer.param_groups[0]["params"][2:]
    with pytest.raises(InvalidRequest, match=r"must also hold '1\.weight', '1\.bias'"):
        site.round(sites, None)


def test_a_budget_needs_its_own_engines_optimizer(federate, tmp_path):
    sites = federate(network())
    site, round = PrivateSite(), sites.invite()
    stranger = Budget(PrivacyEngine(), epsilon=1, delta=1e-5, ledger=tmp_path / "other")
    block = train(round, site.model, site.optimizer, privacy=stranger)
    with pytest.raises(InvalidRequest, match="did not count this step"), block:
        site.epoch()
    inner, budget = site.optimizer.original_optimizer, site.budget(tmp_path / "ledger")
    block = train(round, site.model, inner, privacy=budget)
    with pytest.raises(InvalidRequest, match="make_private returned"), block:
        pass
    assert sites.job.status().submitted == 0


@pytest.mark.parametrize("budgeted", [True, False])
def test_stepping_the_inner_optimizer_is_refused(federate, tmp_path, budgeted):
    sites = federate(network())
    site = PrivateSite()
    budget = site.budget(tmp_path / "ledger") if budgeted else None
    block = sites.torch_round(site.model, site.optimizer, privacy=budget)
    site.optimizer = site.optimizer.original_optimizer
    with pytest.raises(InvalidRequest, match="without clipping or noise"), block:
        site.epoch(BALANCED)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_step_of_a_second_optimizer_does_not_leave(federate, layer):
    model = nn.Sequential(network(), network())
    sites = federate(model, local=["1.*"])
    site = PrivateSite(model)
    second = optim.SGD(site.model._module[layer].parameters())

    def step_both():
        site.epoch(BALANCED)
        site.model(BALANCED[0][0].to(DEVICE)).sum().backward()
        second.step()

    block = sites.torch_round(site.model, site.optimizer)
    with pytest.raises(InvalidRequest, match=f"'{layer}.bias' changed outside"), block:
        step_both()
    assert sites.job.status().submitted == 0


def test_ghost_clipping_with_the_plain_loss_is_refused(federate):
    sites = federate(network())
    site = PrivateSite(grad_sample_mode="ghost")
    site.criterion = nn.CrossEntropyLoss()
    with pytest.raises(InvalidRequest, match="not clipped"):
        site.round(sites, None, BALANCED)
    assert sites.job.status().submitted == 0


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_that_a_round_breaks_off_does_not_join_the_next_rounds(federate, mode):
    """An example in both would weigh twice the clipping bound, under one dose of noise."""
    sites = federate(network())
    site = PrivateSite(noise_multiplier=0, poisson_sampling=False, **clipping(mode, 1.0))
    with BatchMemoryManager(
        data_loader=site.loader, max_physical_batch_size=2, optimizer=site.optimizer
    ) as batches:
        site.round(sites, None, [next(iter(batches))])
    assert site.round(sites, None, BALANCED).steps == 1
    assert_filled(sites.job.weights(), 0)


def refused(federate, tmp_path, site, loop, reason):
    sites = federate(network())
    block = sites.torch_round(site.model, site.optimizer, privacy=site.budget(tmp_path / "ledger"))
    with pytest.raises(InvalidRequest, match=reason), block:
        loop()
    assert sites.job.status().submitted == 0


# No batch of these is empty, or likely to have the size of another.
MANY = TensorDataset(*(tensor.repeat_interleave(50, 0) for tensor in DATA.tensors))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batches", ["shuffled", "replayed", "two views", "a higher rate"])
def test_a_step_on_anything_but_one_new_poisson_batch_is_refused(federate, tmp_path, mode, batches):
    site = PrivateSite(data=MANY, poisson_sampling=batches != "shuffled", **clipping(mode, 1.0))

    def loop():
        if batches == "a higher rate":
            site.loader.batch_sampler.sample_rate = 0.75
        if batches == "two views":
            site.epoch((x.repeat(2, 1), y.repeat(2)) for x, y in site.loader)
        site.epoch(list(site.loader) * 2 if batches == "replayed" else None)

    refused(federate, tmp_path, site, loop, "one whole, new Poisson batch")


def test_a_refusal_that_the_loop_catches_still_keeps_the_update_at_the_site(federate, tmp_path):
    site = PrivateSite(data=MANY)

    def loop():
        with contextlib.suppress(Exception):
            site.epoch([MANY[:]])
        site.optimizer.zero_grad()
        site.epoch()

    refused(federate, tmp_path, site, loop, "Poisson batch")


def test_batches_are_poisson_samples_whatever_the_loaders_seed():
    sampler = PrivateSite(data=MANY).loader.batch_sampler
    taken = np.zeros((400, len(MANY)), bool)
    for epoch in range(100):
        sampler.generator = torch.Generator().manual_seed(0)
        for step, rows in enumerate(sampler):
            taken[4 * epoch + step, rows] = True
    assert len(np.unique(taken, axis=0)) == 400
    assert taken.mean() == pytest.approx(0.25, abs=0.006)  # 8 standard deviations
    assert taken.sum(1).var() == pytest.approx(800 * 0.25 * 0.75, rel=0.5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_batches_that_a_worker_draws_ahead_serve_later_rounds(federate, tmp_path):
    sites, site = federate(network()), PrivateSite(data=MANY)
    site.loader.num_workers, site.loader.prefetch_factor = 1, 2
    batches = iter(site.loader)
    for _ in range(4):
        assert site.round(sites, site.budget(tmp_path / "ledger"), [next(batches)]).steps == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_clipping_schedule_is_refused_where_opacus_lowers_only_the_noise(
    federate, tmp_path, mode
):
    site = PrivateSite(data=MANY, **clipping(mode, 1.0))
    ExponentialGradClip(site.optimizer, gamma=0.5).step()
    if mode == "flat":
        assert site.round(federate(network()), site.budget(tmp_path / "ledger")).steps == 4
    else:
        refused(federate, tmp_path, site, site.epoch, "but the noise is for")


def test_adaptive_clipping_is_refused(federate, tmp_path):
    site = PrivateSite(
        data=MANY,
        clipping="adaptive",
        target_unclipped_quantile=0.5,
        clipbound_learning_rate=0.2,
        max_clipbound=10,
        min_clipbound=0.1,
        unclipped_num_std=10,
    )
    refused(federate, tmp_path, site, site.epoch, "adaptive clipping")


def test_parameters_of_16_bits_are_refused(federate, tmp_path):
    model = network().bfloat16()
    site = PrivateSite(model)
    with pytest.raises(InvalidRequest, match="32 bits"):
        site.round(federate(model), site.budget(tmp_path / "ledger"))


@pytest.mark.parametrize("extra", ["penalty in the loss", "penalty's own pass", "scaling"])
def test_ghost_clipping_refuses_what_joins_the_clipped_gradient(federate, tmp_path, extra):
    site = PrivateSite(data=MANY, grad_sample_mode="ghost")
    weight = site.model._module.weight

    def loop():
        x, y = next(iter(site.loader))
        loss, penalty = site.criterion(site.model(x.to(DEVICE)), y.to(DEVICE)), weight.sum()
        (loss + penalty if extra == "penalty in the loss" else loss).backward()
        if extra == "penalty's own pass":
            penalty.backward()
        if extra == "scaling":
            weight.grad *= 100
        site.optimizer.step()

    refused(federate, tmp_path, site, loop, "not clipped")


def test_a_proximal_term_is_added_after_opacus_has_clipped(federate):
    sites = federate(network())
    site = PrivateSite(noise_multiplier=0.0, max_grad_norm=1e-3, poisson_sampling=False)
    batch = next(iter(site.loader))
    with sites.torch_round(site.model, site.optimizer, proximal=5):
        site.epoch([batch])
        first = site.model._module.weight.detach().cpu().clone()
        site.epoch([batch])
    # The clipped gradient hardly changes, and lr · μ takes back half of the first step.
    torch.testing.assert_close(
        torch.from_numpy(sites.job.weights()["weight"]), 1.5 * first, rtol=1e-3, atol=0
    )
    variate = torch.from_numpy(sites.job.variates("a")["weight"])
    torch.testing.assert_close(variate, -first / 0.1, rtol=1e-3, atol=0)


@pytest.mark.parametrize("seeded", [False, True])
def test_secure_mode_set_by_hand_still_gets_secret_noise(federate, seeded):
    def trained():
        torch.manual_seed(0)
        site = PrivateSite(noise_generator=torch.Generator().manual_seed(0) if seeded else None)
        site.optimizer.secure_mode = True
        sites = federate(network())
        site.round(sites, None, batches=[DATA[:4]])
        return sites.job.weights()["weight"]

    assert (trained() != trained()).all()


def test_a_second_optimizer_is_refused(federate):
    site = PrivateSite()
    optimizers = [site.optimizer, torch.optim.SGD([torch.zeros(1, requires_grad=True)])]
    block = federate(network()).torch_round(site.model, optimizers)
    with pytest.raises(InvalidRequest, match="one DPOptimizer"), block:
        pytest.fail("the block ran")


def test_a_round_without_noise_is_refused_once_the_job_shows_an_epsilon(federate, tmp_path):
    sites, site = federate(network()), PrivateSite()
    budget = site.budget(tmp_path / "ledger", math.inf)
    site.round(sites, budget)
    site.optimizer.noise_multiplier = 0
    with pytest.raises(PolicyRefusal, match="a round without noise"):
        site.round(sites, budget)
    assert sites.job.status().model == 1
