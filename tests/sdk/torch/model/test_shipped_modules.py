"""Walks the modules that torch.nn and Opacus ship, with PyTorch's own loading as the reference."""

import inspect

import opacus.layers
import pytest
import torch
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn.utils import parametrizations, prune

from fedscaffold import InvalidRequest
from fedscaffold.torch import load

# A value for each argument that some constructor requires.
ARGUMENTS = {
    **dict.fromkeys(["in_features", "out_features", "in1_features", "in2_features"], 4),
    **dict.fromkeys(["in_channels", "out_channels", "num_features", "num_channels"], 4),
    **dict.fromkeys(["input_size", "hidden_size", "embed_dim", "d_model", "normalized_shape"], 4),
    **dict.fromkeys(["num_embeddings", "embedding_dim", "n_classes", "num_classes"], 4),
    **dict.fromkeys(["num_heads", "nhead", "num_groups", "kernel_size"], 2),
    **dict.fromkeys(["num_layers", "num_encoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["output_size", "padding", "size", "norm_type", "threshold", "value"], 1),
    **{"upscale_factor": 1, "downscale_factor": 1, "groups": 1, "dim": 0, "unflattened_size": (1,)},
    **{"dim_feedforward": 4, "cutoffs": [2], "mode": "LSTM", "affine": True},
    "track_running_stats": True,
}
OPTIONAL = ("dim_feedforward", "num_encoder_layers", "num_decoder_layers", "d_model", "nhead")
OPTIONAL += ("affine", "track_running_stats")


def built(kind):
    source = nn.RNNBase if issubclass(kind, nn.RNNBase) else kind
    values = ARGUMENTS | {
        "encoder_layer": lambda: built(nn.TransformerEncoderLayer),
        "decoder_layer": lambda: built(nn.TransformerDecoderLayer),
    }
    arguments = {
        name: values[name]() if name.endswith("_layer") else values[name]
        for name, p in inspect.signature(source.__init__).parameters.items()
        if name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if (p.default is p.empty or name in OPTIONAL) and (name != "mode" or kind is source)
    }
    return kind(**arguments)


def shipped():
    """Those with state. The others here need arguments of their own, or are abstract."""
    apart = {"DataParallel", "FractionalMaxPool2d", "FractionalMaxPool3d", "RNNCellBase"}
    kinds = {
        name: kind
        for package in (nn, opacus.layers)
        for name, kind in vars(package).items()
        if inspect.isclass(kind) and issubclass(kind, nn.Module) and name not in apart
    }
    return {name: kind for name, kind in kinds.items() if built(kind).state_dict(keep_vars=True)}


def reparametrized(change):
    def build():
        layer = nn.Linear(4, 4)
        change(layer)
        return layer

    return build


KINDS = shipped()
LAZY = {name: kind for name, kind in KINDS.items() if name.startswith("Lazy")}
BUILDERS = {name: lambda kind=kind: built(kind) for name, kind in KINDS.items() if name not in LAZY}
BUILDERS |= {
    "weight_norm": reparametrized(parametrizations.weight_norm),
    "spectral_norm": reparametrized(parametrizations.spectral_norm),
    "orthogonal": reparametrized(parametrizations.orthogonal),
    "old spectral_norm": reparametrized(nn.utils.spectral_norm),
    "pruned": reparametrized(lambda layer: prune.random_unstructured(layer, "weight", 0.5)),
    "ParameterList": lambda: nn.ParameterList([torch.ones(2)]),
    "ParameterDict": lambda: nn.ParameterDict({"a": torch.ones(2)}),
    "attention with every weight": lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True, kdim=2),
    "deep LSTM": lambda: nn.LSTM(4, 4, 2, bidirectional=True),
}


def scrambled(layer):
    model = nn.Sequential(layer, nn.Linear(1, 1))
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.copy_(torch.rand(tensor.shape) * 9)
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    for buffer in model.buffers():
        buffer += 1


def test_the_walk_finds_the_modules():
    assert {"Conv3d", "GRU", "Transformer", "InstanceNorm1d", "DPLSTM", "LazyLinear"} < KINDS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_module_loads_and_trains_as_with_its_own_state_dict(federate, build):
    first, reference, site, loaded = (scrambled(build()) for _ in range(4))
    reference.load_state_dict(first.state_dict())
    step(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
    sites = federate(first)
    optimizer = torch.optim.SGD(site.parameters(), lr=0.1)
    with sites.torch_round(site, optimizer):
        step(site, optimizer)
    load(loaded, sites.job.weights())
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", LAZY)
def test_a_lazy_module_takes_weights_but_cannot_give_them(federate, name):
    with pytest.raises(InvalidRequest, match=r"tensor '\w+' has no values yet; run a lazy module"):
        federate(built(LAZY[name]))
    eager, lazy = scrambled(built(KINDS[name.removeprefix("Lazy")]))[0], built(LAZY[name])
    load(lazy, {key: tensor.numpy() for key, tensor in eager.state_dict().items()})
    torch.testing.assert_close(lazy.state_dict(), eager.state_dict())


@pytest.mark.parametrize("name", ["LSTM", "GRU", "deep LSTM"])
def test_a_site_may_fix_a_layer_whose_parameters_stay_the_same(federate, name):
    reference, site = scrambled(BUILDERS[name]()), ModuleValidator.fix(scrambled(BUILDERS[name]()))
    assert type(site[0]).__name__.startswith("DP")
    sites = federate(reference)
    optimizer = torch.optim.SGD(site.parameters(), lr=0.1)
    with sites.torch_round(site, optimizer):
        step(site, optimizer)
    step(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
    inputs = torch.randn(3, 2, 4)
    for job in (sites.job, federate(site).job):
        plain = scrambled(BUILDERS[name]())
        load(plain, job.weights())
        torch.testing.assert_close(plain.state_dict(), reference.state_dict())
    torch.testing.assert_close(site[0](inputs), reference[0](inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["BatchNorm2d", "MultiheadAttention", "Transformer"])
def test_a_fix_that_changes_the_tensors_is_refused_with_a_remedy_that_works(federate, name):
    model = scrambled(BUILDERS[name]())
    site = ModuleValidator.fix(model)
    optimizer = torch.optim.SGD(site.parameters(), lr=0.1)
    refusal = pytest.raises(InvalidRequest, match=r"missing.*create the job from the fixed model")
    with refusal, federate(model).torch_round(site, optimizer):
        pass
    with federate(ModuleValidator.fix(model)).torch_round(site, optimizer) as run:
        step(site, optimizer)
    assert run.receipt.status == "accepted"


def test_a_site_may_fix_an_instance_norm(federate):
    model = scrambled(BUILDERS["InstanceNorm1d"]())
    site = ModuleValidator.fix(scrambled(BUILDERS["InstanceNorm1d"]()))
    with federate(model).torch_round(site, torch.optim.SGD(site.parameters(), lr=0.1)):
        torch.testing.assert_close(site.state_dict(), model.state_dict())


def test_opacuss_attention_on_its_own_is_refused_with_the_remedy(federate):
    with pytest.raises(InvalidRequest, match=r"'qlinear.weight'.*inside another module"):
        federate(BUILDERS["DPMultiheadAttention"]())
