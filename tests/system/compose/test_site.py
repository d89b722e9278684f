"""deploy/site-compose.yml, against the service of docker-compose.yml."""

import os
from functools import partial

import pytest

from tests.system.compose.stack import docker

pytestmark = pytest.mark.slow

PROGRAM = """
from pathlib import Path
from fedscaffold import Client

with Client.from_environment() as client:
    client.submit_sums({"n": int(Path("/data/n").read_text())}, examples=20)
"""


def test_a_site_in_a_container_takes_jobs_before_and_after_a_restart(
    stack, admin, command, tmp_path
):
    files, project = tmp_path / "files", stack.environment["COMPOSE_PROJECT_NAME"]
    access = ("--address", stack.address, "--credentials", stack.credentials)
    command("site", "invite", "invitation", "-o", files, "--site-address", "service:50051", *access)
    (files / "policy.toml").write_text('[programs]\ncount = ["python", "count.py"]\n')
    (files / "count.py").write_text(PROGRAM)
    (files / "n").write_text("7")
    for path in (files, *files.iterdir()):
        path.chmod(0o755)
    network = tmp_path / "network.yml"
    network.write_text(f"networks: {{default: {{name: {project}_default, external: true}}}}")
    site = partial(
        docker,
        *("compose", "-p", f"{project}-site", "-f", "deploy/site-compose.yml", "-f", network),
        env=os.environ | {"SITE_FILES": str(files), "SITE_DATA": str(files), "SITE_EXTRAS": ""},
    )
    options = {"sums": {"n": ()}, "rounds": 0, "min_sum_sites": 1, "min_clients": 1}
    try:
        for step in (("up", "--detach", "--build", "--wait"), ("restart",)):
            site(*step)
            job = admin.create_job(step[0], {}, sites=["invitation"], program="count", **options)
            assert job.totals(timeout=120).sums["n"] == 7
            job.delete()
    finally:
        site("down", "--volumes")
