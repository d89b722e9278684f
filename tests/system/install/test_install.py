"""Installs the package as a user would, and runs it outside the checkout."""

import os
import re
import shutil
import subprocess

import pytest

from fedscaffold import Coordinator
from tests.support.repository import ROOT
from tests.system.install.installation import Installation

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SITE = """
import sys
import fedscaffold, fedscaffold_service.cli, numpy

numpy.savez("model.npz", w=numpy.zeros(1))
with fedscaffold.Coordinator(sys.argv[1]) as coordinator:
    job = coordinator.create_job("plain", {"w": 0.0}, rounds=2, min_clients=1)
    with fedscaffold.Client(sys.argv[1], job="plain", name="a") as client:
        for round in client.rounds():
            round.submit({"w": round.weights["w"] + 1 - round.correction["w"]}, lr_sum=1)
    print(job.weights()["w"])
"""

TRACED_SITE = """
import sys
from fedscaffold import Client, Evaluation

with Client(sys.argv[1], job="traced", name="a") as client:
    for round in client.rounds(evaluate=lambda weights: Evaluation(loss=1, examples=1)):
        moved = round.weights["w"] + 1 - round.correction["w"]
        round.submit({"w": moved}, lr_sum=1, metrics={"loss": 1})
"""


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository with the working tree as its one commit."""
    directory = tmp_path_factory.mktemp("repository")
    subprocess.check_call(["git", "init", "--quiet", directory])
    git = ["git", "--git-dir", directory / ".git", "--work-tree", ROOT]
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.check_call([*git, "add", "."], cwd=ROOT)
    subprocess.check_call([*git, *identity, "commit", "--quiet", "--no-gpg-sign", "-m", "test"])
    return f"git+file://localhost{directory}"  # older pips refuse a URL without a host


@pytest.fixture(scope="module")
def plain(tmp_path_factory, wheel):
    """Installed from a folder of wheels, as at a site with no network."""
    installation = Installation(tmp_path_factory.mktemp("plain"))
    pins = ROOT / "constraints.txt"
    installation.pip("wheel", "--wheel-dir", "wheels", "--constraint", pins, wheel)
    offline = ("--isolated", "--no-index", "--find-links", "wheels")
    installation.pip("install", "--no-compile", *offline, "fedscaffold")
    return installation


@pytest.fixture(scope="module")
def address(plain):
    with plain.serving() as address:
        with Coordinator(address) as coordinator:
            coordinator.create_job("any", {"w": 0.0})
        yield address


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One environment for both sources, which spares installing the demo's libraries twice."""
    return Installation(tmp_path_factory.mktemp("demo"))


def test_a_plain_install_serves_a_job_without_any_extra(plain, address):
    assert plain.run("python", "-c", SITE, address) == "2.0\n"
    plain.run("fedscaffold", "job", "create", "from-file", "model.npz")
    plain.run("fedscaffold", "job", "export", "plain", "plain.safetensors")
    assert "Finished" in plain.run("fedscaffold", "job", "status", "plain")
    (packages,) = plain.directory.glob("venv/lib/*/site-packages")
    assert (packages / "fedscaffold/py.typed").exists()
    assert not {"torch", "flwr", "sklearn", "matplotlib"}.intersection(os.listdir(packages))


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_a_site_talks_only_to_the_service_and_listens_writes_and_starts_nothing(plain, address):
    with Coordinator(address) as coordinator:
        job = coordinator.create_job("traced", {"w": 0.0}, rounds=2, min_clients=1)
        calls = "trace=connect,sendto,sendmsg,sendmmsg,listen,openat,execve"
        strace = ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", "trace"]
        site = [plain.bin / "python", "-B", "-c", TRACED_SITE, address]
        subprocess.check_call([*strace, *site], cwd=plain.directory, env=plain.variables)
        assert job.weights()["w"] == 2
    trace = (plain.directory / "trace").read_text()
    peers = re.findall(r'_port=htons\((\d+)\).*?"(?:::ffff:)?([^"]+)"', trace)
    assert {f"{host}:{port}" for port, host in peers} == {address}
    assert re.findall(r" listen\(.*|.*O_(?:WRONLY|RDWR).*", trace) == []
    assert trace.count(" execve(") == 1


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("demo", ["fedscaffold", "demo"]),
        ("torch", ["fedscaffold", "job", "export", "any", "model.pt"]),
        ("torch", ["python", "-c", "import fedscaffold.torch"]),
        ("sklearn", ["python", "-c", "import fedscaffold.sklearn"]),
        ("opacus", ["python", "-c", "import fedscaffold.opacus"]),
        ("flower", ["python", "-c", "from fedscaffold_flower import Scaffold"]),
    ],
)
def test_a_missing_extra_is_named(plain, address, extra, command):
    lines = plain.run(*command, status=1).splitlines()
    assert f"'{extra}' extra" in lines[-1]
    assert len(lines) == 1 or command[0] == "python"


# The distances are those of the same training in plain NumPy.
@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        ("wheel", [], {"SCAFFOLD": 0.016, "FedAvg": 0.44}),
        ("git_url", ["--rounds", "8"], {"SCAFFOLD": 0.64, "FedAvg": 0.83}),
    ],
    ids=["wheel", "git"],
)
def test_the_demo_runs(request, shared, source, flags, expected):
    origin = request.getfixturevalue(source)
    shared.pip("uninstall", "--yes", "fedscaffold")
    shared.install(f"fedscaffold[demo] @ {origin.as_uri() if source == 'wheel' else origin}")
    plot = shared.directory / "fedscaffold-demo.png"
    plot.unlink(missing_ok=True)

    output = shared.run("fedscaffold", "demo", *flags)

    distances = dict(re.findall(r"^(SCAFFOLD|FedAvg) +\S+% +\S+ +(\S+)", output, re.MULTILINE))
    assert {label: float(text) for label, text in distances.items()} == expected
    assert plot.read_bytes().startswith(b"\x89PNG")
