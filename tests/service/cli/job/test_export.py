import os
import resource
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from fedscaffold import Evaluation
from tests.support.study import evaluate


def test_export_writes_the_model_that_is_asked_for(cli, job, site):
    job.configure(keep_best=("auc", "max"))
    client = site("a")
    for value, auc in [(10.0, 0.6), (20.0, 0.9), (30.0, 0.7)]:
        number = job.open_round()
        client.fetch_round().submit({"w": [value]}, lr_sum=1)
        job.close_round()
        job.record_metrics(number, {"auc": auc})
    for choice, value in [("latest", 30), ("0", 0), ("1", 10), ("Best", 20)]:
        cli("job", "export", job.name, "out.safetensors", "--model", choice)
        assert load_file("out.safetensors")["w"] == value


def test_a_tied_tensor_is_written_under_both_names(cli, coordinator, job_name):
    coordinator.create_job(job_name, {"in": [4.0]}, tied={"out": "in"})
    cli("job", "export", job_name, "out.safetensors")
    assert load_file("out.safetensors") == {"in": [4], "out": [4]}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["old.npz"], "cannot hold bfloat16, the dtype of 'w'"),
        (["old.npz", "--model", "7"], "model 7"),
        (["old.npz", "--model", "last"], "a number, best, average or latest"),
        (["model.onnx"], ".safetensors, .npz"),
        (["nowhere/a.npz"], "nowhere/a.npz: No such file"),
    ],
)
def test_a_refused_export_changes_no_file(cli, coordinator, job_name, arguments, cause):
    coordinator.create_job(job_name, {"w": np.ones(1, ml_dtypes.bfloat16)})
    Path("old.npz").write_text("precious")
    assert cause in cli.error("job", "export", job_name, *arguments)
    assert os.listdir() == ["old.npz"]
    assert Path("old.npz").read_text() == "precious"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("name", ["old.npz", "old.safetensors"])
def test_a_write_that_fails_halfway_keeps_the_old_file(cli, coordinator, job_name, name):
    coordinator.create_job(job_name, {"w": np.ones(100_000)})
    Path(name).write_text("precious")
    process = cli.start("job", "export", job_name, name)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (400_000, 400_000))
    (line,) = process.communicate()[1].splitlines()
    assert name in line
    assert "too large" in line
    assert os.listdir() == [name]
    assert Path(name).read_text() == "precious"


def test_an_export_follows_a_link_and_has_the_usual_permissions(cli, job):
    Path("usual").touch()
    cli("job", "export", job.name, "new.safetensors")
    assert Path("new.safetensors").stat().st_mode == Path("usual").stat().st_mode

    Path("private").touch(0o640)
    Path("link.safetensors").symlink_to("private")
    cli("job", "export", job.name, "link.safetensors")
    assert load_file("private") == {"w": [0]}
    assert Path("private").stat().st_mode & 0o777 == 0o640


def test_a_site_that_the_shared_statistics_fail_is_named_wherever_the_model_is(
    cli, federate, tmp_path
):
    study = federate()
    for name, loss in {"fine": 0.1, "odd": 0.9}.items():
        result = Evaluation(loss=loss, examples=20, metrics={"own_statistics/loss": 0.1})
        evaluate(study, name, 0, result)
    study.job.finish()
    cli("job", "report", study.job.name, tmp_path / "report.html")
    shown = (
        cli("job", "status", study.job.name),
        (tmp_path / "report.html").read_text().replace("&#39;", "'"),
        cli.run("job", "export", study.job.name, tmp_path / "model.npz").err,
    )
    for text in shown:
        assert "much worse at 'odd' than" in text
