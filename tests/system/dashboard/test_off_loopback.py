"""The dashboard on every address, inside a network namespace that has only a made-up one."""

import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.dashboard import PASSWORD, Visitor, running_dashboard
from tests.support.deployment import Deployment
from tests.support.federation import filled

pytestmark = pytest.mark.slow

ADDRESS = "192.0.2.1"  # reserved for examples


def test_other_machines_log_in_at_the_name_in_the_services_own_certificate(tmp_path):
    setup = f'ip link set lo up && ip address add {ADDRESS}/32 dev lo && exec "$@"'
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("this machine gives a user no network namespace")
    outside = os.readlink("/proc/self/ns/net")
    command = [*isolated, sys.executable, "-m", __spec__.name, tmp_path, outside]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3], timeout=120)


def visit(folder):
    from fedscaffold_service.security.directory import CredentialsDirectory
    from fedscaffold_service.security.provisioning import provision

    provision(CredentialsDirectory(folder / "credentials"), [ADDRESS])
    with Deployment(folder) as deployment:
        deployment.coordinator.create_job("sepsis", filled(0))
        flags = (*deployment.flags, "--listen", "0.0.0.0:0")
        with running_dashboard(*flags, password=PASSWORD) as url:
            trust = ssl.create_default_context(cafile=deployment.keys.ca)
            visitor = Visitor(f"https://{ADDRESS}:{urlsplit(url).port}", trust)
            assert visitor.request("/updates").status == 401
            assert visitor.request("/", {"password": PASSWORD}).status == 303
            assert "sepsis" in visitor.request("/updates").text
            assert visitor.request("/updates", Host="another.test").status == 400


if __name__ == "__main__":
    assert os.readlink("/proc/self/ns/net") != sys.argv[2]
    visit(Path(sys.argv[1]))
