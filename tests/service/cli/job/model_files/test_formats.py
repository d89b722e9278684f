import itertools
import json
import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from fedscaffold import InvalidRequest
from fedscaffold._tooling import manifest_of
from fedscaffold_service.cli.job.model_files import read_model
from fedscaffold_service.limits import Limits
from tests.support.serving import serving

TENSORS = {
    **{name: np.arange(6).reshape(2, 3).astype(name) for name in ("f8", "f4", "f2", "i4", "u1")},
    "bool": np.array([True, False]),
    "counter": np.array(2**53 + 1),
    "empty": np.zeros((0, 3), "f4"),
    "café/weight.npy": np.ones(1),
}
BFLOAT16 = {"half": np.array([1.5, -3e38], ml_dtypes.bfloat16)}


def described(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def test_safetensors_keep_every_dtype_in_and_out(cli, coordinator, job_name):
    safetensors.numpy.save_file(TENSORS | BFLOAT16, "in.safetensors")
    cli("job", "create", job_name, "in.safetensors")
    cli("job", "export", job_name, "out.safetensors")
    for tensors in (
        coordinator.job(job_name).weights(),
        safetensors.numpy.load_file("out.safetensors"),
    ):
        assert described(tensors) == described(TENSORS | BFLOAT16)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files_keep_every_dtype_in_and_out(cli, job_name, save):
    save("in.npz", **TENSORS)
    Path("in.npz").rename("My Model.NPZ")
    cli("job", "create", job_name, "My Model.NPZ")
    cli("job", "export", job_name, "out.npz")
    with np.load("out.npz") as exported:
        assert described(exported) == described(TENSORS)


def test_fortran_order_and_big_endian_keep_their_values(cli, coordinator, job_name):
    np.savez("in.npz", w=np.asfortranarray([[1, 2], [3, 4]], ">f4"))
    cli("job", "create", job_name, "in.npz")
    assert coordinator.job(job_name).weights()["w"].tolist() == [[1, 2], [3, 4]]


def test_npz_takes_the_names_of_savezs_own_arguments(cli, coordinator, job_name):
    coordinator.create_job(job_name, {"file": 1.0, "allow_pickle": 2.0})
    cli("job", "export", job_name, "out.npz")
    with np.load("out.npz") as exported:
        assert dict(exported) == {"file": 1, "allow_pickle": 2}


def test_a_state_dict_keeps_its_dtypes_and_ties(cli, coordinator, job_name):
    import torch

    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)
    ).bfloat16()
    model[2].weight = model[0].weight
    torch.save(model.state_dict(), "in.pt")
    cli("job", "create", job_name, "in.pt", "--corrected", "*")
    assert set(coordinator.job(job_name).variates()) == set(dict(model.named_parameters()))
    cli("job", "export", job_name, "out.pt")
    exported = torch.load("out.pt", weights_only=True)
    torch.testing.assert_close(exported, model.state_dict(), rtol=0, atol=0)
    assert exported["0.weight"].data_ptr() == exported["2.weight"].data_ptr()


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def float8():
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}).encode()
    return struct.pack("<Q", len(header)) + header + b"\0"


def truncated_npz(path):
    np.savez(path, w=np.ones(100))
    path.write_bytes(path.read_bytes()[:-30])


WHOLE = safetensors.numpy.save({"w": np.ones(100)})
BAD_FILES = [
    ("missing.npz", lambda path: None, "missing.npz: No such file"),
    ("folder.npz", Path.mkdir, "is a folder without"),
    ("empty.safetensors", Path.touch, "is empty"),
    ("model.h5", lambda path: path.write_text("x"), ".safetensors, .npz"),
    ("lfs.safetensors", lambda path: path.write_text("version https://git-lfs.x"), "git lfs pull"),
    ("cut.safetensors", lambda path: path.write_bytes(WHOLE[:-1]), "not a whole safetensors"),
    ("float8.safetensors", lambda path: path.write_bytes(float8()), "float8"),
    ("renamed.npz", lambda path: path.write_bytes(WHOLE), "not a whole .npz"),
    ("cut.npz", truncated_npz, "not a whole .npz"),
    ("none.npz", np.savez, "no tensor"),
    ("pickle.npz", lambda path: np.savez(path, w=np.array([Trap()])), "'w' in pickle.npz"),
    ("dict.npz", lambda path: np.savez(path, TENSORS), "np.savez(file, **tensors)"),
    ("text.npz", lambda path: np.savez(path, w=np.array(["a"])), "'w' has dtype"),
    ("nan.npz", lambda path: np.savez(path, w=[np.nan]), "'w'"),
    ("mask.npz", lambda path: np.savez(path, w=[0, -np.inf]), "make it frozen"),
    ("bfloat16.npz", lambda path: np.savez(path, **BFLOAT16), "save it as safetensors"),
    ("text.pt", lambda path: path.write_text("hello"), "text.pt"),
]


@pytest.mark.parametrize(("name", "write", "cause"), BAD_FILES, ids=[f[0] for f in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(cli, coordinator, job_name, name, write, cause):
    write(Path(name))
    assert cause in cli.error("job", "create", job_name, name)
    assert job_name not in [job.name for job in coordinator.jobs()]
    assert not Path("unpickled").exists()


@pytest.mark.slow
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_npz_is_refused_or_changes_no_tensor(tmp_path, save):
    # "a" is longer than zipfile reads ahead, and one bit turns the name "b" into "c".
    tensors = {"a": np.arange(1300.0).reshape(13, 100), "b": np.ones(2, "f4"), "c": np.array(3)}
    path = tmp_path / "model.npz"
    save(path, **tensors)
    whole = path.read_bytes()
    headers_and_directory = [*range(130), *range(whole.index(b"PK\x01\x02"), len(whole))]
    for position, bit in itertools.product(headers_and_directory, (1, 64, 128)):
        damaged = bytearray(whole)
        damaged[position] ^= bit
        path.write_bytes(damaged)
        with suppress(InvalidRequest):
            assert described(read_model(path).tensors) == described(tensors), (position, bit)


def save_shards():
    weight_map = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("ab", 1)}
    for name, shard in weight_map.items():
        safetensors.numpy.save_file({name: np.array([ord(name)], "f4")}, shard)
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return weight_map.values()


@pytest.mark.parametrize(
    "given", [".", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_shards_give_the_whole_model(cli, coordinator, job_name, given):
    save_shards()
    cli("job", "create", job_name, given)
    assert coordinator.job(job_name).weights() == {"a": 97, "b": 98}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_may_have_a_byte_order_mark(cli, coordinator, job_name, encoding):
    save_shards()
    index = Path("model.safetensors.index.json")
    index.write_text(index.read_text(), encoding)
    cli("job", "create", job_name, index)
    assert coordinator.job(job_name).weights() == {"a": 97, "b": 98}


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors"])
def test_an_export_says_which_local_tensors_it_lacks(cli, coordinator, job_name, name):
    coordinator.create_job(job_name, {"body": 0.0}, local=["head.*"])
    assert "lacks 'head.*', which stay on each site" in cli.run("job", "export", job_name, name).err


def test_class_weights_are_neither_trained_nor_averaged(cli, coordinator, job_name):
    np.savez("in.npz", **{"head.weight": np.ones((2, 2)), "criterion.weight": np.ones(2)})
    cli("job", "create", job_name, "in.npz")
    assert [spec.name for spec in manifest_of(coordinator.job(job_name)).uploaded] == [
        "head.weight"
    ]


def test_shards_that_are_not_all_there_are_refused(cli, job_name):
    first, second = map(Path, save_shards())
    second.write_bytes(first.read_bytes())
    assert f"the shard {second} lacks 'b'" in cli.error("job", "create", job_name, first)
    second.unlink()
    assert f"the shard '{second}'" in cli.error("job", "create", job_name, first)
    Path("model.safetensors.index.json").unlink()
    assert "is one shard of 2" in cli.error("job", "create", job_name, first)


def test_an_export_does_not_go_beside_stale_shards_or_into_a_bare_folder(cli, job):
    save_shards()
    assert "without config.json" in cli.error("job", "export", job.name, ".")
    Path("config.json").write_text("{}")
    assert "in shards" in cli.error("job", "export", job.name, ".")


def test_an_npz_keeps_more_kinds_than_fit_in_one_comment(cli, coordinator, job_name):
    weights = {f"{index:0>200}": 0.0 for index in range(400)}
    coordinator.create_job(job_name, weights, buffers=weights)
    cli("job", "export", job_name, "out.npz")
    assert read_model(Path("out.npz")).kinds.buffers == list(weights)


@pytest.mark.parametrize("name", ["big.safetensors", "big.npz", "big.pt"])
def test_a_model_past_the_limit_is_refused_before_it_is_read(cli, coordinator, job_name, name):
    size = 8 << 20
    coordinator.create_job(job_name, {"a": np.zeros(size, "u1"), "b": 0.0}, tied={"c": "a"})
    cli("job", "export", job_name, name)
    with serving(Path.cwd() / "state", limits=Limits(max_model_bytes=size + 7)) as address:
        create = ("job", "create", "big", name, "--address", address)
        tracemalloc.start()
        try:
            refusal = cli.error(*create)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert f"would be {size + 8}; the service's --max-model-bytes" in refusal
        assert peak < size / 4
        cli(*create, "--local", "b")
