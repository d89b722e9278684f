from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fedscaffold.torch
from fedscaffold import Client, InvalidOption, InvalidRequest
from fedscaffold_service.simulation import simulate, split_by_label


def network(outputs):
    """Its features are far from zero and of very different sizes, which whitening must undo."""
    torch.manual_seed(0)
    body = nn.Linear(4, 4)
    with torch.no_grad():
        body.weight *= torch.tensor([[30], [1], [1], [0.3]])
        body.bias += 5
    return nn.Sequential(body, nn.Dropout(0.5), nn.Linear(4, outputs))


def examples(classes):
    random = torch.Generator().manual_seed(1)
    labels = torch.arange(240) % classes
    return torch.randn(240, 4, generator=random) + torch.eye(4)[labels], labels


def features_of(model, inputs):
    return model[0](inputs).detach().double().numpy()


@pytest.fixture
def refitted(service, coordinator, job_name):
    """Three unequal sites, sorted by target, refit over gRPC. It gives each site's model."""

    def run(outputs, inputs, targets, **options):
        fedscaffold.torch.create_refit_job(
            coordinator, job_name, network(outputs), min_clients=3, **options
        )
        shares = targets.argsort(stable=True).split([40, 80, 120])
        models = [
            nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, outputs)) for _ in shares
        ]

        def site(number):
            batches = [(inputs[rows], targets[rows]) for rows in shares[number].split(32)]
            with Client(service.address, job=job_name, name=f"site-{number}") as client:
                fedscaffold.torch.refit(client, models[number], batches)

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(site, range(3)))
        for model in models:
            assert model.training
            torch.testing.assert_close(model[0].state_dict(), network(outputs)[0].state_dict())
        return models[0].eval()

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "outputs"), [(3, 3), (2, 1)])
def test_a_classifier_gets_the_pooled_logistic_regression(refitted, classes, outputs):
    inputs, labels = examples(classes)
    loss = "binary_cross_entropy" if outputs == 1 else "cross_entropy"
    model = refitted(outputs, inputs, labels, loss=loss)
    features = features_of(model, inputs)
    solver = LogisticRegression(C=1e9, solver="newton-cg", tol=1e-10).fit(features, labels)
    scores = model(inputs).detach()
    found = scores.sigmoid() if outputs == 1 else scores.softmax(1)
    np.testing.assert_allclose(found, solver.predict_proba(features)[:, -outputs:], atol=0.01)


def test_a_regression_gets_the_pooled_least_squares(refitted):
    inputs, labels = examples(3)
    targets = labels + inputs[:, 3]
    model = refitted(1, inputs, targets, loss="squared_error")
    features = features_of(model, inputs)
    expected = LinearRegression().fit(features, targets).predict(features)
    np.testing.assert_allclose(model(inputs).detach()[:, 0], expected, atol=0.01, rtol=0.01)


def test_the_simulator_refits_the_model_that_its_job_made():
    data = inputs, labels = examples(3)

    def idle(client, share):
        for round in client.rounds():
            round.submit(round.weights, lr_sum=1)

    def evaluate(weights):
        fedscaffold.torch.load(model := network(3).eval(), weights)
        return {"loss": nn.functional.cross_entropy(model(inputs), labels).item()}

    (run,) = simulate(
        network(3),
        idle,
        split_by_label(data, labels, 3),
        {"it": {}},
        evaluate=evaluate,
        refit=lambda client, share: fedscaffold.torch.refit(client, network(3), [share]),
        seeds=1,
        baselines=(),
        progress=False,
        rounds=1,
    ).runs
    solver = LogisticRegression(C=1e9).fit(inputs, labels)
    least = -solver.predict_log_proba(inputs)[range(240), labels].mean()
    assert run.results["refitted"]["loss"] == pytest.approx(least, abs=1e-3)


def test_the_simulator_takes_a_refits_options_and_asks_for_them_before_it_trains():
    inputs, targets = examples(3)[0], torch.linspace(-1, 2, 240)
    trained, model = [], network(1)

    def idle(client, share):
        for round in client.rounds():
            trained.append(round.submit(round.weights, lr_sum=1))

    def evaluate(weights):
        fedscaffold.torch.load(model.eval(), weights)
        return {"error": (model(inputs)[:, 0] - targets).square().mean().item()}

    def refit(client, share):
        fedscaffold.torch.refit(client, network(1), [share])

    def compare(**more):
        sites = list(zip(inputs.split(80), targets.split(80), strict=True))
        usual = {"evaluate": evaluate, "refit": refit, "baselines": None, "progress": False}
        return simulate(model, idle, sites, {"it": {}}, rounds=1, seeds=1, **usual, **more)

    with pytest.raises(InvalidOption, match=r"refit_options.*one output"):
        compare()
    for endless in ({"rounds": None}, {"manual": True}, {"min_clients": 4}):
        with pytest.raises(InvalidOption, match=r"refit_options.*(needs rounds|3 sites)"):
            compare(refit_options={"loss": "squared_error", **endless})
    assert not trained
    (run,) = compare(refit_options={"loss": "squared_error"}).runs
    features = np.column_stack([features_of(model, inputs), np.ones(240)])
    (least,) = np.linalg.lstsq(features, targets.double().numpy(), rcond=None)[1] / 240
    assert run.results["refitted"]["error"] == pytest.approx(least, abs=1e-4)


def test_a_refit_that_would_not_wait_for_its_sites_gets_a_warning(coordinator, job_name):
    with pytest.warns(UserWarning, match="set min_clients to the number of sites"):
        fedscaffold.torch.create_refit_job(coordinator, job_name, network(3))


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (3, {"layer": "head"}, "no Linear layer 'head'.*'2'"),
        (3, {"local": ["2.*"]}, "tied or local"),
        (3, {"frozen": ["0.weight"]}, "sets 'frozen' itself"),
        (1, {}, "binary_cross_entropy"),
        (3, {"loss": "hinge"}, "loss must be one of"),
    ],
)
def test_a_layer_that_cannot_be_refitted_is_refused(coordinator, outputs, options, message):
    with pytest.raises((InvalidRequest, InvalidOption), match=message):
        fedscaffold.torch.create_refit_job(coordinator, "never", network(outputs), **options)


@pytest.fixture
def lone_site(service, coordinator, job_name):
    fedscaffold.torch.create_refit_job(
        coordinator, job_name, network(3), min_clients=1, min_sum_sites=1
    )
    with Client(service.address, job=job_name, name="site") as client:
        yield client


def test_a_private_site_refuses(lone_site):
    from opacus import GradSampleModule

    with pytest.raises(InvalidRequest, match="DP-SGD would cover neither"):
        fedscaffold.torch.refit(lone_site, GradSampleModule(network(3)), [examples(3)])


class TwoLayers(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.last, self.run = nn.Linear(4, 4), nn.Linear(4, 4), run

    def forward(self, inputs):
        return self.run(self, inputs)


@pytest.mark.parametrize(
    ("run", "refusal"),
    [
        (lambda m, x: m.first(m.last(x).relu()), "runs layer 'first' after"),
        (lambda m, x: {"logits": m.first(m.last(x).tanh())}, "runs layer 'first' after"),
        (lambda m, x: (m.first(m.last(x)), x), "runs layer 'first' after"),
        (lambda m, x: {"logits": m.first(x), "other": m.last(x)}, "no part in the scores"),
        (lambda m, x: {"logits": m.last(x), "other": m.first(x)}, None),
        (lambda m, x: (m.first(hidden := m.last(x)), hidden), "runs layer 'first' after"),
        (lambda m, x: m.last(x).sigmoid(), "suits loss='binary_cross_entropy'"),
        (lambda m, x: {"logits": (z := m.last(x)), "confidence": m.first(z)}, None),
        (lambda m, x: torch.distributions.Categorical(logits=m.last(x)), None),
        (lambda m, x: (m.first(x)[:, :2], m.last(x).nan_to_num()), None),
        (lambda m, x: m.last(m.first(x)).log_softmax(1), None),
    ],
)
@pytest.mark.filterwarnings("error:the refit fits")
def test_only_the_layer_that_makes_the_scores_is_refitted(
    service, coordinator, job_name, run, refusal
):
    fedscaffold.torch.create_refit_job(
        coordinator, job_name, model := TwoLayers(run), min_clients=1, min_sum_sites=1, rounds=1
    )
    expected = pytest.raises(InvalidRequest, match=refusal) if refusal else nullcontext()
    with Client(service.address, job=job_name, name="site") as client, expected:
        fedscaffold.torch.refit(client, model, [examples(3)] * 2)
    assert bool(model.last.weight.any()) == (refusal is None)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.first(x) + m.last(x),
        lambda m, x: -m.last(x),
        lambda m, x: (m.first(x), m.last(x)),
        lambda m, x: (9 * m.last(x), x),
        lambda m, x: m.last(x).flip(1),
    ],
)
def test_a_model_that_changes_the_layers_outputs_gets_a_warning(
    service, coordinator, job_name, run
):
    fedscaffold.torch.create_refit_job(
        coordinator, job_name, model := TwoLayers(run), min_clients=1, min_sum_sites=1, rounds=1
    )
    client = Client(service.address, job=job_name, name="site")
    with client, pytest.warns(UserWarning, match="outputs of layer 'last' to the targets"):
        fedscaffold.torch.refit(client, model, [examples(3)])


@pytest.mark.parametrize("layer", [None, "2"])
def test_a_last_layer_with_a_computed_weight_is_not_passed_over(coordinator, layer):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), weight_norm(nn.Linear(4, 3)))
    with pytest.raises(InvalidRequest, match="layer '2' has a weight that is computed"):
        fedscaffold.torch.create_refit_job(coordinator, "never", model, layer=layer)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the refit fits")
def test_a_model_that_is_compiled_whole_is_refitted(lone_site):
    class Network(nn.Sequential):
        def forward(self, inputs):  # PyTorch compiles none of its own modules
            return self[2](self[0](inputs))

    (model := Network(*network(3))).compile(backend="eager", fullgraph=True)
    inputs, labels = examples(3)
    fedscaffold.torch.refit(lone_site, model, [(inputs, labels)])
    solver = LogisticRegression(C=1e9).fit(inputs, labels)
    least = -solver.predict_log_proba(inputs)[range(240), labels].mean()
    loss = nn.functional.cross_entropy(model.eval()(inputs), labels).item()
    assert loss == pytest.approx(least, abs=1e-3)


def test_a_layer_that_is_prepared_for_quantization_is_refused(coordinator):
    layer = torch.ao.nn.qat.Linear(4, 3, qconfig=torch.ao.quantization.default_qat_qconfig)
    with pytest.raises(InvalidRequest, match="refit before you prepare"):
        fedscaffold.torch.create_refit_job(coordinator, "never", nn.Sequential(layer))


def test_a_refit_under_adam_has_no_default_momentum(coordinator, job_name):
    adam = {"server_optimizer": "adam", "server_learning_rate": 0.01, "min_clients": 3}
    job = fedscaffold.torch.create_refit_job(coordinator, job_name, network(3), **adam)
    assert job.status().options.server_momentum == 0


def test_a_class_that_the_layer_lacks_is_refused(lone_site):
    with pytest.raises(InvalidRequest, match="class numbers from 0 to 2"):
        fedscaffold.torch.refit(lone_site, network(3), [examples(4)])
