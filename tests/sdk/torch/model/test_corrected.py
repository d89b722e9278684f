"""Which tensors a job from a module corrects when its creator names none."""

import pytest
import torch
from torch import nn

from fedscaffold import JobExists
from fedscaffold.torch import create_job


def module(**parts):
    made = nn.Module()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def frozen(part):
    return part.requires_grad_(False)


def blocks():
    return nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))


def language_model():
    model = module(wte=nn.Embedding(30, 8), h=blocks(), norm=nn.LayerNorm(8))
    model.decoder = nn.Linear(8, 30, bias=False)
    model.decoder.weight = model.wte.weight
    return model


def adapted(inputs, outputs):
    """With peft's names."""
    return module(
        base_layer=frozen(nn.Linear(inputs, outputs)),
        lora_A=module(default=nn.Linear(inputs, 1, bias=False)),
        lora_B=module(default=nn.Linear(1, outputs, bias=False)),
    )


def with_mask():
    mask = nn.Module()
    mask.register_buffer("table", torch.ones(5, 5))
    return module(net=mlp(3, 4, 9), loss=mask)


def corrected_modules(job):
    return {name.rpartition(".")[0] or name for name in job.variates()}


MODELS = {
    "one layer": (
        lambda: module(norm=nn.LayerNorm(4), fc=nn.Linear(4, 2), scale=nn.Parameter(torch.ones(2))),
        "norm fc scale",
    ),
    "several": (lambda: mlp(8, 6, 4, 2), "2"),
    "an autoencoder": (lambda: mlp(8, 4, 2, 4, 8), "3"),
    "a head first": (lambda: module(out=nn.Linear(4, 2), body=mlp(8, 6, 4)), "out"),
    "a wide head first": (lambda: module(head=mlp(8, 12, 20), body=blocks()), "head.1"),
    "a head before convolutions": (
        lambda: module(fc=nn.Linear(36, 1), a=nn.Conv2d(1, 8, 3), b=nn.Conv2d(8, 4, 3)),
        "fc",
    ),
    "a first layer named head": (
        lambda: module(head=nn.Conv2d(3, 8, 3), body=nn.Conv2d(8, 8, 3), end=nn.Conv2d(8, 3, 3)),
        "end",
    ),
    "one channel in and out": (
        lambda: nn.Sequential(nn.Conv2d(1, 8, 3), nn.Conv2d(8, 4, 3), nn.ConvTranspose2d(4, 1, 2)),
        "2",
    ),
    "two heads": (lambda: module(body=mlp(3, 8), a=nn.Linear(8, 2), b=nn.Linear(8, 1)), "a b"),
    "a list of deep heads": (
        lambda: module(body=mlp(3, 8), heads=nn.ModuleList([mlp(8, 6, 2), mlp(8, 5, 3)])),
        "heads.0.1 heads.1.1",
    ),
    "recurrent": (
        lambda: module(words=nn.Embedding(5, 8), rnn=nn.LSTM(8, 8), fc=nn.Linear(8, 2)),
        "fc",
    ),
    "a final norm and scale": (
        lambda: module(
            scale=nn.Parameter(torch.ones(())),
            net=mlp(3, 8, 2),
            hidden_norm=nn.BatchNorm1d(8),
            norm=nn.BatchNorm1d(2),
        ),
        "net.1 norm scale",
    ),
    "a parametrized head": (
        lambda: nn.Sequential(nn.Linear(3, 8), nn.utils.parametrizations.weight_norm(mlp(8, 2)[0])),
        "1 1.parametrizations.weight",
    ),
    "a buffer after the head": (with_mask, "net.1"),
    "tied output embeddings": (language_model, "wte"),
    "a frozen head": (lambda: module(body=mlp(3, 8, 8), head=frozen(nn.Linear(8, 2))), "body.1"),
    "a frozen teacher": (lambda: module(a=mlp(3, 4, 9), b=frozen(mlp(3, 50, 20))), "a.1"),
    "adapters and a head": (
        lambda: module(q=adapted(8, 8), v=adapted(8, 8), classifier=nn.Linear(8, 2)),
        "classifier",
    ),
    "an adapter on every layer": (
        lambda: nn.Sequential(adapted(8, 8), adapted(8, 8)),
        "0.lora_A.default 0.lora_B.default 1.lora_A.default 1.lora_B.default",
    ),
    "adapters alone": (
        lambda: module(q=adapted(8, 8), v=adapted(8, 8), lm_head=frozen(nn.Linear(8, 30))),
        "q.lora_A.default q.lora_B.default v.lora_A.default v.lora_B.default",
    ),
}


@pytest.mark.parametrize(("make", "expected"), MODELS.values(), ids=MODELS)
def test_the_layers_that_make_the_outputs_are_corrected(coordinator, job_name, make, expected):
    assert corrected_modules(create_job(coordinator, job_name, make())) == set(expected.split())


def test_under_a_local_head_the_last_shared_layer_is_corrected(coordinator, job_name):
    model = module(head=nn.Linear(8, 2), body=mlp(3, 8, 8))
    job = create_job(coordinator, job_name, model, local=["head.*"])
    assert corrected_modules(job) == {"body.1"}


def test_the_choice_is_said_only_if_it_leaves_something_out(coordinator, job_name, caplog):
    create_job(coordinator, f"{job_name}-1", mlp(3, 2))
    create_job(coordinator, f"{job_name}-2", mlp(3, 4, 2), corrected=["0.*"])
    create_job(coordinator, f"{job_name}-3", mlp(3, 4, 2), algorithm="fedavg")
    job = create_job(coordinator, f"{job_name}-4", mlp(3, 4, 2), corrected=["*"])
    assert corrected_modules(job) == {"0", "1"}
    assert not caplog.text
    create_job(coordinator, job_name, mlp(3, 4, 2))
    assert "corrects only '1.*'" in caplog.text
    assert "corrected=['*']" in caplog.text


@pytest.mark.parametrize("layers", [{"1"}, {"0", "1"}])
def test_no_initial_variate_is_dropped(coordinator, job_name, layers):
    model = mlp(3, 4, 2)
    given = {name: t.numpy() for name, t in model.state_dict().items() if name[0] in layers}
    variates = create_job(coordinator, job_name, model, initial_variates=given).variates()
    assert {n: v.tolist() for n, v in variates.items()} == {n: v.tolist() for n, v in given.items()}


def test_a_job_that_corrects_every_tensor_reopens_as_it_is(coordinator, job_name, caplog):
    model = mlp(3, 4, 2)
    coordinator.create_job(job_name, {name: t.numpy() for name, t in model.state_dict().items()})
    assert corrected_modules(create_job(coordinator, job_name, model, exist_ok=True)) == {"0", "1"}
    assert not caplog.text
    with pytest.raises(JobExists, match="corrected"):
        create_job(coordinator, job_name, model, exist_ok=True, corrected=["1.*"])
    for _ in range(2):
        job = create_job(coordinator, f"{job_name}-new", model, exist_ok=True)
        assert corrected_modules(job) == {"1"}
