"""For both of Flower's APIs, a client's training is the code of an SDK site."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import opacus
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from opacus.accountants import RDPAccountant
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.torch
from fedscaffold import Client, InvalidRequest
from fedscaffold.opacus import Budget
from fedscaffold_flower import FitRound, OpacusScaffold, clientapp, named_weights
from tests.flower.in_process import LocalGrid, manager_of, run

_random = torch.Generator().manual_seed(0)
DATA = [
    (torch.randn(8, 2, generator=_random) + site, torch.full((8,), site, dtype=torch.long))
    for site in range(2)
]


def network():
    """It has a buffer, a counter, a frozen bias and a tied weight."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[0].bias.requires_grad_(False)
    model[2].weight = model[0].weight
    return model


NETWORK = network()


def train_with(optimizer_kind, **options):
    def train(round, site):
        model = copy.deepcopy(NETWORK)
        optimizer = optimizer_kind(model.parameters(), lr=0.05)
        where = {"state_dir": options["root"] / str(site)} if options else {}
        with fedscaffold.torch.train(round, model, optimizer, **where) as run:
            for _ in range(3):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(DATA[site][0]), DATA[site][1]).backward()
                optimizer.step()
            run.report(examples=8, metrics={"head": model[2].bias[0]})

    return train


def sdk_site(service, job, site, train):
    with Client(service.address, job=job.name, name=str(site)) as client:
        for round in client.rounds():
            train(round, site)


class TorchClient(NumPyClient):
    def __init__(self, site, train):
        self.site, self.train = site, train

    def fit(self, parameters, config):
        round = FitRound(parameters, config)
        self.train(round, self.site)
        return round.result()

    def evaluate(self, parameters, config):
        model = copy.deepcopy(NETWORK)
        fedscaffold.torch.load(model, named_weights(parameters, config))
        return model[2].bias[0].item(), 8, {}


def grid_of(train):
    app = ClientApp()

    @app.train()
    def _(message, context):
        round = clientapp.Round(message)
        train(round, context.node_config["site"])
        return round.reply()

    return LocalGrid(app, [{"site": 0}, {"site": 1}])


@pytest.fixture(params=["NumPyClient", "ClientApp"])
def train_on_flower(request, scaffold, message_scaffold):
    def rounds_of(train, model, rounds, **options):
        if request.param == "ClientApp":
            strategy = message_scaffold(model=model, fraction_evaluate=0, **options)
            strategy.start(grid_of(train), ArrayRecord(model.state_dict()), rounds)
        else:
            state = ndarrays_to_parameters([t.numpy() for t in model.state_dict().values()])
            strategy = scaffold(
                initial_parameters=state,
                model=model,
                variates_on="service",
                fraction_evaluate=0,
                **options,
            )
            run(strategy, manager_of(TorchClient(site, train) for site in range(2)), rounds)
        return strategy.job

    return rounds_of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.Adam, {}),
        (torch.optim.SGD, {"corrected": ["2.*"], "server_momentum": 0.5}),
        (torch.optim.Adam, {"corrected": ["1.*"], "server_optimizer": "yogi", "server_tau": 0.1}),
        (torch.optim.SGD, {"download_compression": "int8"}),
    ],
)
def test_flower_clients_end_on_the_bits_of_sdk_sites(
    train_on_flower, service, coordinator, job_name, optimizer, options
):
    train = train_with(optimizer)
    sdk_job = fedscaffold.torch.create_job(
        coordinator,
        f"{job_name}-sdk",
        NETWORK,
        rounds=3,
        sites=["0", "1"],
        weighting="uniform",
        server_learning_rate=0.5,
        averaging=0.5,
        **{"corrected": ["*"]} | options,
    )
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda site: sdk_site(service, sdk_job, site, train), range(2)))
    job = train_on_flower(train, NETWORK, 3, learning_rate=0.5, averaging=0.5, **options)
    np.testing.assert_equal(job.weights("average"), sdk_job.weights("average"))
    np.testing.assert_equal(job.weights(), sdk_job.weights())
    np.testing.assert_equal(job.variates(), sdk_job.variates())
    assert job.history()[-1].metrics == sdk_job.history()[-1].metrics


def test_a_numpy_client_evaluates_the_model_by_name(scaffold):
    state = ndarrays_to_parameters([t.numpy() for t in NETWORK.state_dict().values()])
    strategy = scaffold(initial_parameters=state, model=NETWORK, variates_on="service")
    clients = [TorchClient(site, train_with(torch.optim.SGD)) for site in range(2)]
    history = run(strategy, manager_of(clients), 1)
    assert history.losses_distributed == [(1, strategy.job.weights()["2.bias"][0])]


def test_local_tensors_stay_on_nodes_and_on_an_sdk_site_beside_them(
    message_scaffold, service, tmp_path
):
    strategy = message_scaffold(model=NETWORK, local=["2.bias", "1.*"], fraction_evaluate=0)
    job = strategy.open_job(ArrayRecord(NETWORK.state_dict()))
    grid = grid_of(train_with(torch.optim.SGD, root=tmp_path))
    twin = train_with(torch.optim.SGD, root=tmp_path / "sdk")
    with ThreadPoolExecutor(1) as thread, Client(service.address, job=job.name, name="0") as client:
        thread.submit(lambda: [twin(round, 0) for round in client.rounds()])
        strategy.start(grid, ArrayRecord(NETWORK.state_dict()), 2)
    assert list(grid.sent[0].content["arrays"]) == ["0.weight", "0.bias", "2.weight"]
    first, second = (
        {n: p.metrics["head"] for n, p in r.participants.items()} for r in job.history()
    )
    node = f"flower-{min(grid.nodes)}"
    assert second[node] == second["0"] > first[node]


def test_a_node_that_would_lose_its_local_tensors_is_refused(message_scaffold, caplog):
    strategy = message_scaffold(model=NETWORK, local=["2.bias"], fraction_evaluate=0)
    strategy.start(grid_of(train_with(torch.optim.SGD)), ArrayRecord(NETWORK.state_dict()), 2)
    assert strategy.job.status().model == 1
    assert "this site has trained in 1" in caplog.text


def zeros():
    model = nn.Linear(2, 2)
    model.load_state_dict({name: 0 * t for name, t in model.state_dict().items()})
    return model


def private_training(ledgers, epsilons, **noise):
    """All is made anew for each message, as on a SuperNode."""

    def train(round, site):
        model, engine = zeros(), opacus.PrivacyEngine(accountant="rdp")
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=DataLoader(TensorDataset(*DATA[site]), batch_size=4),
            **noise,
        )
        budget = Budget(engine, epsilon=epsilons[site], delta=1e-5, ledger=ledgers / str(site))
        with fedscaffold.torch.train(round, model, optimizer, privacy=budget):
            for x, y in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()

    return train


def epsilon_after(steps):
    accountant = RDPAccountant()
    accountant.history = [(2.0, 0.5, steps)]
    return accountant.get_epsilon(1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("quick_rdp")
def test_private_clients_spend_their_budget_and_then_leave(train_on_flower, tmp_path):
    epsilons = [epsilon_after(3) + 1e-6, 100]
    train = private_training(tmp_path, epsilons, noise_multiplier=2.0, max_grad_norm=1.0)
    job = train_on_flower(train, opacus.GradSampleModule(zeros()), 4)
    assert [len(summary.counted) for summary in job.history()] == [2, 2, 1, 1]
    members = [(m.state, m.privacy.epsilon) for m in job.status().members.values()]
    assert sorted(members) == [
        ("enrolled", pytest.approx(epsilon_after(8))),
        ("retired", pytest.approx(epsilon_after(3))),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_private_client_applies_the_correction_unclipped(on_service, tmp_path):
    strategy = on_service(
        OpacusScaffold,
        model=opacus.GradSampleModule(zeros()),
        variates_on="service",
        min_available_clients=1,
    )
    train = private_training(tmp_path, [np.inf], noise_multiplier=0.0, max_grad_norm=1e-9)
    ((_, ins),) = strategy.configure_fit(1, None, manager_of([TorchClient(0, train)]))
    ones = [np.ones((2, 2), np.float32), np.ones(2, np.float32)]
    y, _, _ = TorchClient(0, train).fit(strategy.server_model_weights + ones, ins.config)
    assert y[0] == pytest.approx(np.full((2, 2), -0.2))


def test_opacus_scaffold_starts_from_the_wrapped_model(on_service):
    plain = nn.Linear(2, 3)
    strategy = on_service(OpacusScaffold, model=opacus.GradSampleModule(plain), learning_rate=0.5)
    np.testing.assert_equal(
        strategy.job.weights(), {n: t.numpy() for n, t in plain.state_dict().items()}
    )
    np.testing.assert_equal(strategy.server_control_variates, [np.zeros((3, 2)), np.zeros(3)])
    assert strategy.job.status().options.server_learning_rate == 0.5


def test_opacus_scaffold_takes_ghost_clippings_wrapper_and_refuses_a_plain_model(on_service):
    with pytest.raises(InvalidRequest, match=r"wrapped by Opacus.*plain Linear"):
        on_service(OpacusScaffold, model=zeros())
    ghost = opacus.grad_sample.GradSampleModuleFastGradientClipping(zeros())
    assert list(on_service(OpacusScaffold, model=ghost).job.weights()) == ["weight", "bias"]


def test_initial_arrays_that_are_not_the_models_are_refused(message_scaffold):
    with pytest.raises(InvalidRequest, match="only one of initial_arrays and the model"):
        message_scaffold(model=zeros()).open_job(ArrayRecord(NETWORK.state_dict()))


def test_a_tensor_frozen_for_a_round_takes_c_as_its_variate(train_on_flower):
    def train(round, site):
        model = nn.Linear(1, 1)
        model.bias.requires_grad_(round.number == 1)
        optimizer = torch.optim.Adam(model.parameters())
        with fedscaffold.torch.train(round, model, optimizer):
            gradient = 1.0 + round.number
            (gradient * model(torch.ones(1))).backward()
            optimizer.step()

    variates = train_on_flower(train, nn.Linear(1, 1), 2).variates()
    assert (variates["bias"].item(), variates["weight"].item()) == pytest.approx((2, 3))
