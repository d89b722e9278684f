"""Release 1 itself, which `make test-faults` installs from its commit, beside this code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedscaffold import Coordinator, InvalidOption
from fedscaffold._contract import versions
from testbed.service import ServiceProcess

pytestmark = pytest.mark.slow

INSTALLED = Path(__file__).parents[3] / ".venv-release-1"
OLD, NEW = {"PYTHONPATH": str(INSTALLED)}, {}


def start(release, *arguments):
    command = [sys.executable, Path(__file__).with_name("any_release.py"), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | release, text=True, **pipes)


def output_of(process):
    output, errors = process.communicate(timeout=150)
    assert process.returncode == 0, errors
    return output


def test_release_1_is_what_runs():
    program = (
        "import fedscaffold._client as old, fedscaffold_service.mathematics as too; print(too)"
    )
    found = subprocess.check_output([sys.executable, "-c", program], env=os.environ | OLD)
    assert str(INSTALLED) in found.decode()


@pytest.mark.parametrize(("service", "coordinator"), [(NEW, OLD), (OLD, NEW)], ids=["new", "old"])
def test_sites_of_both_releases_train_on_either_service(tmp_path, service, coordinator):
    with ServiceProcess(tmp_path / "state", env=service) as running:
        address = running.address
        output_of(start(coordinator, "create", address, '{"rounds": 3, "min_clients": 4}'))
        sites = [
            start(OLD, "train", address, "a", 2),
            start(OLD, "train", address, "b", 6, "int8"),
            start(NEW, "train", address, "c", 10),
            start(NEW, "train", address, "d", 14, "int8"),
        ]
        try:
            found = json.loads(output_of(start(coordinator, "report", address)))
            assert [output_of(site) for site in sites] == [""] * 4
        finally:
            for site in sites:
                site.kill()
    # Each round halves the way to the mean target, 8, and c is the last mean gradient.
    # The rounding of int8 is random, and now and then moves these means by a few 1e-4.
    assert found == {
        "options": [5, {"lr": 0.5}],
        "counted": [list("abcd")] * 3,
        "losses": pytest.approx([0, 4, 6, 7], abs=1e-3),
        "w": pytest.approx(7, abs=1e-3),
        "count": 3,
        "c": pytest.approx(6 - 8, abs=1e-3),
    }


def test_a_site_of_release_1_trains_in_a_job_with_download_compression(tmp_path):
    options = {"rounds": 3, "download_compression": "int8"}
    with ServiceProcess(tmp_path / "state") as running:
        address = running.address
        output_of(start(NEW, "create", address, json.dumps(options)))
        sites = [start(OLD, "train", address, "a", 2), start(NEW, "train", address, "b", 14)]
        try:
            found = json.loads(output_of(start(OLD, "report", address)))
            assert [output_of(site) for site in sites] == [""] * 2
        finally:
            for site in sites:
                site.kill()
    assert found["losses"] == pytest.approx([0, 4, 6, 7], abs=1e-3)
    assert found["c"] == pytest.approx(6 - 8, abs=1e-3)


def test_a_site_of_release_1_joins_with_an_identitys_invitation(cli, coordinator):
    cli("site", "invite", "a")
    job = coordinator.create_job("k", {"w": np.zeros(1)}, sites=["a"])
    program = "import fedscaffold; fedscaffold.Client.from_file('a.json', job='k').close()"
    subprocess.run([sys.executable, "-c", program], env=os.environ | OLD, check=True)
    assert job.status().enrolled == 1


def test_a_site_of_release_1_is_refused_where_only_some_tensors_are_corrected(service, federate):
    job = federate({"w": np.zeros(1), "v": np.zeros(1)}, name="j", corrected=["w"]).job
    errors = start(OLD, "train", service.address, "a", 2).communicate(timeout=150)[1]
    assert "corrected" in errors.splitlines()[-1]
    assert job.status().enrolled == 0


def test_release_1_is_never_asked_for_a_job_whose_sites_it_would_ignore(tmp_path):
    with ServiceProcess(tmp_path / "state", env=OLD) as old, Coordinator(old.address) as new:
        with pytest.raises(InvalidOption, match="does not support 'identities'"):
            new.create_job("j", {"w": np.zeros(1)}, sites=["a"])
        assert new.jobs() == []


def test_an_option_that_release_1_would_ignore_never_reaches_it(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "_OPTIONS_OF_RELEASE_1", {"rounds"})
    with ServiceProcess(tmp_path / "state", env=OLD) as old, Coordinator(old.address) as new:
        with pytest.raises(InvalidOption, match="does not support 'keep_models'"):
            new.create_job("j", {"w": np.zeros(1)}, rounds=1, keep_models=9)
        assert new.jobs() == []
        job = new.create_job("j", {"w": np.zeros(1)}, rounds=1)
        with pytest.raises(InvalidOption, match="does not support 'keep_models'"):
            job.configure(rounds=2, keep_models=9)
        assert job.status().options.rounds == 1
