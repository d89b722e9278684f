from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fedscaffold.torch
from fedscaffold import Client, Evaluation, InvalidOption, InvalidRequest, WrongState
from fedscaffold_service.cli.job.export import export
from fedscaffold_service.simulation import simulate, split_by_label

pytestmark = pytest.mark.slow


def network(outputs):
    """Its features are far from zero and of very different sizes, which slows a plain search."""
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


def logistic(features, labels, penalty=1):
    solver = LogisticRegression(C=1 / penalty, solver="newton-cg", tol=1e-10, max_iter=1000)
    return solver.fit(np.asarray(features, np.float64), labels)


def least_loss(inputs, labels):
    features = features_of(network(3), inputs)
    return log_loss(labels, logistic(features, labels).predict_proba(features))


@pytest.fixture
def refitted(service, coordinator, job_name):
    """Three unequal sites, sorted by target, refit over gRPC. It gives one site's model."""

    def run(model, inputs, targets, *, evaluate=None, compression=None, **options):
        fedscaffold.torch.create_refit_job(coordinator, job_name, model, sites=[*"abc"], **options)
        order = targets.reshape(len(targets), -1)[:, 0].float().argsort(stable=True)
        shares = order.tensor_split([len(order) // 20, len(order) // 2])

        def site(name, share):
            batches = [(inputs[rows], targets[rows]) for rows in share.split(512)]
            for parameter in (own := deepcopy(model)).parameters():
                nn.init.ones_(parameter)
            with Client(service.address, job=job_name, name=name, compression=compression) as each:
                fedscaffold.torch.refit(each, own, batches, evaluate=evaluate)
            assert own.training
            return own.eval().requires_grad_(False)

        with ThreadPoolExecutor(3) as threads:
            first, *others = threads.map(site, "abc", shares)
        detail = coordinator.job(job_name).status().detail
        assert "rounds" in options or detail.endswith("which has stopped moving")
        for other in others:
            torch.testing.assert_close(other.state_dict(), first.state_dict(), rtol=0, atol=0)
        return first

    return run


@pytest.mark.parametrize(
    ("classes", "outputs", "options"),
    [(3, 3, {}), (2, 2, {"penalty": 30}), (2, 1, {"loss": "binary_cross_entropy"})],
)
def test_a_classifier_gets_the_pooled_logistic_regression(refitted, classes, outputs, options):
    inputs, labels = examples(classes)
    model = refitted(network(outputs), inputs, labels, compression="int8", **options)
    features = features_of(network(outputs), inputs)
    expected = logistic(features, labels, options.get("penalty", 1)).predict_proba(features)
    found = model(inputs).sigmoid() if outputs == 1 else model(inputs).softmax(1)
    np.testing.assert_allclose(found, expected[:, -outputs:], atol=2e-3)


@pytest.mark.parametrize(
    ("unit", "penalty", "bias"), [(1, 1, True), (1e-6, 0, True), (1e6, 5, False)]
)
def test_a_regression_gets_the_pooled_ridge(refitted, unit, penalty, bias):
    inputs, labels = examples(3)
    features = network(1)[0](inputs).detach()
    targets = unit * torch.column_stack([labels + inputs[:, 3] + 100, inputs[:, 0]])
    model = refitted(
        nn.Linear(4, 2, bias), features, targets, loss="squared_error", penalty=penalty
    )
    solver = Ridge(penalty, fit_intercept=bias).fit(features.double(), targets.double())
    np.testing.assert_allclose(model(features), solver.predict(features.double()), atol=1e-3 * unit)


def made_up_rows(rows, features, classes, signal):
    random = torch.Generator().manual_seed(0)
    mixing, truth = (torch.randn(features, n, generator=random) for n in (features, classes))
    hidden = torch.randn(rows, features, generator=random)
    chances = (hidden @ truth * signal / features**0.5).softmax(1)
    inputs = (hidden + hidden @ mixing / features**0.5 / 2 + 1).relu()
    return inputs / 4, torch.multinomial(chances, 1, generator=random)[:, 0]


@pytest.mark.parametrize(("rows", "features", "classes"), [(300, 128, 2), (10_000, 64, 10)])
def test_few_rows_are_not_overfitted_and_many_are_fitted(
    refitted, coordinator, job_name, rows, features, classes
):
    inputs, labels = made_up_rows(rows + 2000, features, classes, signal=2)
    model = refitted(nn.Linear(features, classes), inputs[:rows], labels[:rows])
    expected = logistic(inputs[:rows], labels[:rows]).predict_proba(inputs[rows:].double())
    held_out = nn.functional.cross_entropy(model(inputs[rows:]), labels[rows:]).item()
    assert held_out == pytest.approx(log_loss(labels[rows:], expected), abs=2e-4)
    assert coordinator.job(job_name).status().model < 40


@pytest.mark.parametrize("loss", ["cross_entropy", "squared_error"])
def test_a_feature_that_is_rare_at_one_site_alone_is_fitted(refitted, loss):
    inputs, labels = examples(3)
    inputs[:, 1] += 3 * inputs[:, 0]
    inputs[(labels == 0) & (torch.arange(240) > 5), :2] = 0
    if loss == "squared_error":
        model = refitted(nn.Linear(4, 1), inputs, labels[:, None].float(), loss=loss)
        found, expected = model(inputs)[:, 0], Ridge().fit(inputs, labels).predict(inputs)
    else:
        found = refitted(nn.Linear(4, 3), inputs, labels)(inputs).softmax(1)
        expected = logistic(inputs, labels).predict_proba(inputs.double())
    np.testing.assert_allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_layer_converges_as_far_as_its_dtype_allows(refitted, dtype):
    inputs, labels = examples(3)
    inputs = inputs.to(dtype)
    model = refitted(nn.Linear(4, 3, dtype=dtype), inputs, labels).double()
    expected = logistic(inputs.double(), labels).predict_proba(inputs.double())
    np.testing.assert_allclose(model(inputs.double()).softmax(1), expected, atol=0.01)


def test_a_refit_that_is_cut_short_says_so(refitted, coordinator, job_name):
    with pytest.warns(UserWarning, match="ended before its layer had converged"):
        refitted(network(3), *examples(3), rounds=3)
    assert "has not converged" in coordinator.job(job_name).status().detail


def test_the_best_model_and_the_export_load_into_the_network(
    refitted, coordinator, job_name, tmp_path
):
    inputs, labels = examples(3)
    first = network(3).eval()

    def evaluate(weights):
        fedscaffold.torch.load(model := deepcopy(first), weights)
        return Evaluation(
            loss=nn.functional.cross_entropy(model(inputs), labels).item(), examples=9
        )

    result = refitted(network(3), inputs, labels, evaluate=evaluate, keep_best=("loss", "min"))
    best = evaluate(coordinator.job(job_name).weights("best"))
    assert best.loss == pytest.approx(least_loss(inputs, labels), abs=2e-3)
    export(coordinator.job(job_name), tmp_path / "model.pt")
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), result.state_dict())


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
        drop_rate=0.2,
        progress=False,
        rounds=1,
    ).runs
    assert run.results["refitted"]["loss"] == pytest.approx(least_loss(inputs, labels), abs=1e-4)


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
    (run,) = compare(refit_options={"loss": "squared_error", "penalty": 0}).runs
    features = np.column_stack([features_of(model, inputs), np.ones(240)])
    (least,) = np.linalg.lstsq(features, targets.double().numpy(), rcond=None)[1] / 240
    assert run.results["refitted"]["error"] == pytest.approx(least, abs=1e-4)


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (3, {"layer": "head"}, "no Linear layer 'head'.*'2'"),
        (3, {"local": ["2.*"]}, "tied or local"),
        (3, {"frozen": ["0.weight"]}, "sets 'frozen' itself"),
        (3, {"server_momentum": 0.7}, "sets 'server_momentum' itself"),
        (3, {"penalty": -1}, "penalty must be a finite number"),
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


@pytest.fixture
def refit_alone(service, coordinator, job_name):
    def run(model, batches, **options):
        fedscaffold.torch.create_refit_job(
            coordinator, job_name, model, sites=["site"], min_clients=1, min_sum_sites=1, **options
        )
        with Client(service.address, job=job_name, name="site") as client:
            fedscaffold.torch.refit(client, model, batches)

    return run


def test_a_refit_does_not_use_the_default_device(refit_alone):
    model, (inputs, labels) = network(3), examples(3)
    with torch.device("meta"):
        refit_alone(model, [(inputs, labels)])
    loss = nn.functional.cross_entropy(model.eval()(inputs), labels).item()
    assert loss == pytest.approx(least_loss(inputs, labels), abs=1e-3)


def test_a_module_that_changes_with_its_mode_gets_it_back(refit_alone):
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    shared = Merging()
    model = nn.Sequential(shared, Merging().eval(), nn.Sequential(shared).eval(), network(3))
    shared.train()
    refit_alone(model, [examples(3)])
    assert [(m.training, m.is_merged) for m in model[:2]] == [(True, False), (False, True)]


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
        (lambda m, x: m.first(m.last(x).relu()), "computes other scores"),
        (lambda m, x: {"logits": m.first(m.last(x).tanh())}, "computes other scores"),
        (lambda m, x: (m.first(m.last(x)), x), "computes other scores"),
        (lambda m, x: {"logits": m.first(x), "other": m.last(x)}, "no part in the scores"),
        (lambda m, x: {"logits": m.last(x), "other": m.first(x)}, None),
        (lambda m, x: (m.first(hidden := m.last(x)), hidden), "computes other scores"),
        (lambda m, x: m.last(x).sigmoid(), "suits loss='binary_cross_entropy'"),
        (lambda m, x: {"logits": (z := m.last(x)), "confidence": m.first(z)}, None),
        (lambda m, x: torch.distributions.Categorical(logits=m.last(x)), None),
        (lambda m, x: (m.first(x)[:, :2], m.last(x).nan_to_num()), None),
        (lambda m, x: m.last(m.first(x)).log_softmax(1), None),
        (lambda m, x: (z := m.last(x), z.argmax(1), torch.rand(len(x))), None),
        (lambda m, x: ((z := m.last(x)) @ m.first.weight[:3].T, z), "computes other scores"),
        (lambda m, x: {"embedding": (z := m.last(x)), "risk": z.sum(1)}, "computes other scores"),
        (lambda m, x: SimpleNamespace(scores=m.first(m.last(x))), "computes other scores"),
        (lambda m, x: m.first(x) + m.last(x), "computes other scores"),
        (lambda m, x: (9 * m.last(x), x), "computes other scores"),
        (lambda m, x: m.last(x).flip(1), "computes other scores"),
    ],
)
@pytest.mark.filterwarnings("error:the refit fits", "ignore:.*converged")
def test_only_the_layer_that_makes_the_scores_is_refitted(refit_alone, run, refusal):
    nn.init.zeros_((model := TwoLayers(run)).last.weight)
    with pytest.raises(InvalidRequest, match=refusal) if refusal else nullcontext():
        refit_alone(model, [examples(3)] * 2, rounds=2)
    assert bool(model.last.weight.any()) == (refusal is None)


@pytest.mark.filterwarnings("ignore:.*converged")
def test_a_model_with_a_second_head_of_the_same_shape_gets_a_warning(refit_alone):
    with pytest.warns(UserWarning, match="outputs of layer 'last' to the targets"):
        refit_alone(TwoLayers(lambda m, x: (m.first(x), m.last(x))), [examples(3)], rounds=1)


class LanguageModel(nn.Module):
    """Its own loss compares each position's scores with the label that is `shift` further on."""

    def __init__(self, shift):
        super().__init__()
        self.embed, self.head, self.shift = nn.Embedding(5, 5), nn.Linear(5, 5), shift
        nn.init.eye_(self.embed.weight)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.embed(input_ids))
        if labels is None or self.shift is None:
            return {"logits": logits}
        scores, wanted = logits[:, : labels.shape[1] - self.shift].mT, labels[:, self.shift :]
        loss = nn.functional.cross_entropy(scores, wanted, label_smoothing=0.01)
        return {"loss": loss, "logits": logits}


COUNTING = (torch.arange(40)[:, None] + torch.arange(12)) % 5


@pytest.mark.parametrize("shift", [0, 1])
def test_a_language_model_learns_what_its_own_loss_asks_for(refit_alone, shift):
    padding = {"input_ids": COUNTING, "labels": torch.full_like(COUNTING, -100)}
    batch = {"input_ids": COUNTING, "labels": COUNTING.where(torch.arange(12) < 10, -100)}
    refit_alone(model := LanguageModel(shift), [padding, batch])
    assert torch.equal(model(COUNTING)["logits"].argmax(-1), (COUNTING + shift) % 5)
    assert model(**batch)["loss"] < 0.1


@pytest.mark.parametrize(
    ("shift", "batch", "message"),
    [
        (2, {"input_ids": COUNTING, "labels": COUNTING}, "neither with the labels as given"),
        (None, {"input_ids": COUNTING, "labels": COUNTING}, "the targets are the inputs"),
        (1, (COUNTING, COUNTING), "the targets are the inputs"),
    ],
)
def test_labels_that_cannot_be_matched_to_positions_are_refused(refit_alone, shift, batch, message):
    with pytest.raises(InvalidRequest, match=message):
        refit_alone(LanguageModel(shift), [batch])


def test_a_hugging_face_language_model_is_refitted_to_its_own_loss(refit_alone):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 5, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 12}
    model = GPT2LMHeadModel(GPT2Config(**sizes, tie_word_embeddings=False)).eval()
    nn.init.eye_(model.transformer.wte.weight)
    refit_alone(model, [batch := {"input_ids": COUNTING, "labels": COUNTING}])
    assert model(**batch).loss < 0.05


@pytest.mark.filterwarnings("ignore:.*converged")
def test_a_site_may_restart_with_its_texts_padded_otherwise(refit_alone, service, job_name):
    class Masked(LanguageModel):
        def forward(self, input_ids, attention_mask, labels=None):
            return super().forward(input_ids, labels)

    def padded(width):
        pad = partial(nn.functional.pad, pad=(0, width))
        ids, labels, mask = pad(COUNTING, value=4), pad(COUNTING, value=-100), pad(0 * COUNTING + 1)
        return [{"input_ids": ids, "labels": labels, "attention_mask": mask}]

    refit_alone(first := Masked(1), padded(0), rounds=2)
    with Client(service.address, job=job_name, name="site") as client:
        fedscaffold.torch.refit(client, second := Masked(1), padded(3))
    assert torch.equal(first.head.weight, second.head.weight)


def with_local_layer(make_layer, seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), make_layer(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("make_layer", "seed"), [(lambda: nn.BatchNorm1d(16), 0), (lambda: nn.Linear(16, 16), 1)]
)
@pytest.mark.filterwarnings("ignore:.*converged")
def test_a_job_with_local_tensors_needs_the_network_that_the_site_trained(
    service, coordinator, job_name, make_layer, seed
):
    trained, data = with_local_layer(make_layer, 0), examples(3)
    trained(data[0])
    job = fedscaffold.torch.create_refit_job(
        coordinator, job_name, trained, local=["1.*"], min_clients=1, min_sum_sites=1, rounds=3
    )

    def evaluate(weights):
        fedscaffold.torch.load(trained, weights)
        return Evaluation(loss=1, examples=10)

    with Client(service.address, job=job_name, name="site") as client:
        with pytest.raises(InvalidRequest, match="not the one that the site trained"):
            fedscaffold.torch.refit(client, with_local_layer(make_layer, seed), [data])
        fedscaffold.torch.refit(client, trained, [data], evaluate=evaluate)
    assert job.evaluations()[-1].model == 3


@pytest.mark.parametrize("layer", [None, "2"])
def test_a_last_layer_with_a_computed_weight_is_not_passed_over(coordinator, layer):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), weight_norm(nn.Linear(4, 3)))
    with pytest.raises(InvalidRequest, match="layer '2' has a weight that is computed"):
        fedscaffold.torch.create_refit_job(coordinator, "never", model, layer=layer)


@pytest.mark.filterwarnings("error:the refit fits")
def test_a_model_that_is_compiled_whole_is_refitted(lone_site):
    class Network(nn.Sequential):
        def forward(self, inputs):  # PyTorch compiles none of its own modules
            return self[2](self[0](inputs))

    (model := Network(*network(3))).compile(backend="eager", fullgraph=True)
    inputs, labels = examples(3)
    fedscaffold.torch.refit(lone_site, model, [(inputs, labels)])
    loss = nn.functional.cross_entropy(model.eval()(inputs), labels).item()
    assert loss == pytest.approx(least_loss(inputs, labels), abs=1e-4)


def test_a_model_that_spreads_each_batch_over_devices_is_refitted(lone_site):
    class OnTwoDevices(nn.DataParallel):
        """PyTorch's own `forward`, with the CPU standing in for each device."""

        def scatter(self, inputs, kwargs, devices):
            return [(part,) for part in inputs[0].chunk(len(devices))], [{}] * len(devices)

        def replicate(self, module, devices):
            return [module] * len(devices)

        def parallel_apply(self, replicas, inputs, kwargs):
            return [replica(*part) for replica, part in zip(replicas, inputs, strict=True)]

        def gather(self, outputs, device):
            return torch.cat(outputs)

    model, (inputs, labels) = OnTwoDevices(network(3)).cpu(), examples(3)
    model.device_ids, model.output_device, model.src_device_obj = [0, 1], 0, torch.device("cpu")
    fedscaffold.torch.refit(lone_site, model, [(inputs, labels)])
    assert model.device_ids == [0, 1]
    loss = nn.functional.cross_entropy(model.eval()(inputs), labels).item()
    assert loss == pytest.approx(least_loss(inputs, labels), abs=1e-4)


def test_a_layer_that_is_prepared_for_quantization_is_refused(coordinator):
    layer = torch.ao.nn.qat.Linear(4, 3, qconfig=torch.ao.quantization.default_qat_qconfig)
    with pytest.raises(InvalidRequest, match="refit before you prepare"):
        fedscaffold.torch.create_refit_job(coordinator, "never", nn.Sequential(layer))


def test_a_refit_whose_config_was_replaced_says_how_to_redo_it(lone_site, coordinator, job_name):
    coordinator.job(job_name).configure(config={})
    with pytest.raises(WrongState, match="give that to create_refit_job"):
        fedscaffold.torch.refit(lone_site, network(3), [examples(3)])


def test_a_class_that_the_layer_lacks_is_refused(lone_site):
    with pytest.raises(InvalidRequest, match="class numbers from 0 to 2"):
        fedscaffold.torch.refit(lone_site, network(3), [examples(4)])
