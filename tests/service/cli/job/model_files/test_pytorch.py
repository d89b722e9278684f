import argparse
import collections
import enum
import os
import subprocess
import sys
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fedscaffold.torch
from fedscaffold import InvalidRequest
from fedscaffold._tooling import manifest_of
from fedscaffold.torch._arrays import to_tensor
from fedscaffold_service.cli.job.model_files import read_model

FORMATS = {
    "zip": torch.save,
    "before 1.6": partial(torch.save, _use_new_zipfile_serialization=False),
    "protocol 5": partial(torch.save, pickle_protocol=5),
}
in_each_format = pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tied_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    return model


def tensors_of(name):
    return {key: to_tensor(array) for key, array in read_model(Path(name)).tensors.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def layout_of(job):
    manifest = manifest_of(job)
    return {spec.name: spec.kind for spec in manifest.tensors}, manifest.tied, manifest.local


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


CLUTTER = {
    "best": np.float64(0.9),
    "loss": torch.tensor(0.1),
    "args": argparse.Namespace(out=Path("runs"), betas={0.9}, activation=nn.ReLU()),
    "hyper_parameters": Settings(lr=0.1),
    "history": collections.defaultdict(list, {Stage.FIT: collections.deque([1])}),
    "rng": np.random.RandomState(0).get_state(),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
}


@in_each_format
@pytest.mark.parametrize(
    "content",
    [
        lambda model: model.state_dict(),
        lambda model: model.state_dict(keep_vars=True),
        lambda model: nn.ModuleDict({"_orig_mod": nn.DataParallel(model)}).state_dict(),
        lambda model: {"state_dict": model.state_dict(), "ema": {"w": torch.ones(1)}, **CLUTTER},
        lambda model: Settings(net=model.state_dict(), **CLUTTER),
    ],
)
def test_a_checkpoint_gives_its_state_dict_whatever_else_it_holds(save, content):
    model = tied_model().bfloat16()
    save(content(model), "best.pth.tar")
    assert_equal(tensors_of("best.pth.tar"), model.state_dict())
    assert read_model(Path("best.pth.tar")).tied == {"2.weight": "0.weight"}


@in_each_format
def test_every_dtype_and_view_has_the_values_that_were_saved(save):
    names = (
        "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool"
    )
    state = {name: torch.arange(6).to(getattr(torch, name))[1::2] for name in names.split()}
    whole = torch.arange(12.0).view(3, 4)
    state |= {"a": whole, "b": whole.T, "c": whole[1:, 2], "d": whole[2, 3], "e": whole[:0]}
    state |= {"wide": whole[0].expand(2, 4), "minus": torch._neg_view(whole), "noted": whole + 1}
    state["noted"].note = "an attribute"
    save(state, "in.pt")
    assert_equal(tensors_of("in.pt"), state)
    assert read_model(Path("in.pt")).tied == {}


def test_a_file_from_a_big_endian_machine_or_without_checksums_is_read():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.tensor([1.5, 2])}, "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert tensors_of("in.pt")["w"].tolist() == [1.5, 2]
    torch.save({"w": torch.tensor([1.5, 2])}, "in.pt")
    rewritten({"in/byteorder": b"big", "in/data/0": np.array([3, 4], ">f4").tobytes()})
    assert tensors_of("out.pt")["w"].tolist() == [3, 4]


def rewritten(entries):
    with zipfile.ZipFile("in.pt") as old, zipfile.ZipFile("out.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, entries.get(name) or old.read(name))


def test_a_tensor_cannot_reach_outside_its_storage():
    torch.save({"w": torch.ones(100)}, "in.pt")
    rewritten({"in/data/0": bytes(399)})
    with pytest.raises(InvalidRequest, match="outside its storage"):
        tensors_of("out.pt")


@in_each_format
def test_a_file_cannot_run_code(save):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    save({"model": {"w": torch.ones(1)}, "hook": Trap()}, "in.pt")
    assert list(tensors_of("in.pt")) == ["w"]
    assert not Path("ran").exists()


def test_reading_does_not_depend_on_the_installed_torch():
    torch.save({"w": torch.ones(1)}, "in.pt")
    script = """
import sys, pathlib
sys.modules["torch"] = None
from fedscaffold_service.cli.job.model_files import read_model
print(read_model(pathlib.Path("in.pt")).tensors["w"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1.]\n"


ONE = {"w": torch.ones(1)}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (nn.Linear(1, 1), r"holds a Linear.*model\.state_dict\(\)"),
        ({"model": nn.Linear(1, 1)}, r"no tensor is under 'model'.*model\.state_dict\(\)"),
        (torch.ones(1), "holds a Tensor"),
        (ONE | {"epoch": 3}, "no tensor is under 'epoch'"),
        ({"model": ONE, "state_dict": ONE}, "'state_dict', 'model'; choose with --key"),
        ({"G": ONE, "D": ONE}, "'G', 'D'; choose with --key"),
        (ONE | {"head": ONE}, "both under 'head' and beside it"),
        ({"w": torch.ones(1).to_sparse()}, "'w' is sparse"),
        ({"w": torch.ones(1, device="meta")}, "'w' is on the meta device"),
        ({"w": torch.ones(1).to(torch.float8_e5m2)}, "'w' has dtype torch.float8_e5m2"),
    ],
)
def test_other_content_is_refused_with_the_cause(content, reason):
    torch.save(content, "in.pt")
    with pytest.raises(InvalidRequest, match=reason):
        tensors_of("in.pt")


@in_each_format
def test_a_file_that_was_cut_short_is_refused(save):
    save(ONE, "in.pt")
    whole = Path("in.pt").read_bytes()
    for length in (1, 100, len(whole) // 2, len(whole) - 1):
        Path("in.pt").write_bytes(whole[:length])
        with pytest.raises(InvalidRequest, match="cut short"):
            tensors_of("in.pt")


def test_a_flipped_bit_is_refused_or_changes_no_tensor():
    state = {"a": torch.arange(3.0), "b": torch.arange(3)}
    torch.save(state, "in.pt")
    whole = Path("in.pt").read_bytes()
    for position in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        Path("in.pt").write_bytes(damaged)
        with suppress(InvalidRequest):
            assert_equal(tensors_of("in.pt"), state)


def test_key_chooses_among_a_checkpoints_models(cli, coordinator, job_name):
    torch.save({"model": ONE, "ema": {"w": torch.zeros(1)}}, "in.ckpt")
    assert "under 'model', 'ema'" in cli.error("job", "create", job_name, "in.ckpt", "--key", "e")
    cli("job", "create", job_name, "in.ckpt", "--key", "ema")
    assert coordinator.job(job_name).weights() == {"w": 0}


def test_extra_state_is_a_buffer_or_is_left_out_by_name(cli, coordinator, job_name):
    torch.save(ONE | {"a._extra_state": torch.ones(1), "b._extra_state": ONE}, "in.pt")
    assert "leaves out 'b._extra_state'" in cli.run("job", "create", job_name, "in.pt").err
    assert layout_of(coordinator.job(job_name))[0] == {"w": "trainable", "a._extra_state": "buffer"}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("in.pt", lambda model, name: torch.save(model.state_dict(), name)),
        ("in.safetensors", safetensors.torch.save_model),
        ("in.safetensors", lambda m, name: safetensors.torch.save_model(nn.DataParallel(m), name)),
    ],
)
def test_a_file_gives_the_job_that_its_model_gives(
    cli, coordinator, federate, job_name, name, save
):
    model = tied_model()
    save(model, name)
    order = ["--corrected", "2.*"] if name.endswith(".safetensors") else []
    cli("job", "create", job_name, name, *order)
    job, expected = coordinator.job(job_name), federate(model).job
    assert set(job.variates()) == set(expected.variates())
    assert layout_of(job) == layout_of(expected)
    np.testing.assert_equal(job.weights(), expected.weights())


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "pt", "ckpt", "pth.tar"])
def test_an_export_gives_the_same_job_again(cli, coordinator, federate, job_name, suffix):
    model = tied_model()
    model[0].requires_grad_(False)
    model[1].running_var = nn.Parameter(torch.ones(2))
    model.register_buffer("scale", torch.ones(1))
    first = federate(model, local=["2.b*"]).job
    assert cli.run("job", "export", first.name, f"out.{suffix}").status == 0
    cli("job", "create", job_name, f"out.{suffix}")
    assert layout_of(coordinator.job(job_name)) == layout_of(first)
    np.testing.assert_equal(coordinator.job(job_name).weights(), first.weights())


def test_flags_override_the_kinds_of_an_export(cli, coordinator, job_name):
    weights = dict.fromkeys("abcde", 1.0)
    coordinator.create_job("first", weights, frozen=[*"abc"], buffers=["d"], tied={"z": "a"})
    cli("job", "export", "first", "out.npz")
    cli("job", "create", job_name, "out.npz", "--trainable", "z", "--buffer", "b", "--frozen", "d")
    kinds = layout_of(coordinator.job(job_name))[0]
    assert [kinds[name] for name in "abcd"] == ["trainable", "buffer", "frozen", "frozen"]


def test_an_export_loads_strictly_in_pytorch_and_safetensors(cli, coordinator, job_name):
    model = tied_model()
    fedscaffold.torch.create_job(coordinator, job_name, model)
    for name, read in [
        ("out.pt", partial(torch.load, weights_only=True)),
        ("out.pth.tar", lambda name: torch.load(name, weights_only=True)["state_dict"]),
        ("out.safetensors", safetensors.torch.load_file),
    ]:
        cli("job", "export", job_name, name)
        other = tied_model()
        other.load_state_dict(read(name))
        assert_equal(other.state_dict(), model.state_dict())
