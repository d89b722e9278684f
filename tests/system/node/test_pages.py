"""The docs' examples that need programs from outside Python."""

import socket
import subprocess

import numpy as np
import pytest

from fedscaffold import Client
from tests.support.repository import ROOT
from tests.system.docs.pages import tokens_of

pytestmark = pytest.mark.slow

PROTOCOL = "examples/protocol/README.md"


def block(page, containing):
    fences = (token.content for token in tokens_of(ROOT / page) if token.type == "fence")
    (found,) = (content for content in fences if containing in content)
    return found


def test_the_grpcurl_calls_run_a_job(protected):
    script = block(PROTOCOL, "grpcurl").replace("127.0.0.1:50051", protected.address)
    command = ["bash", "-euo", "pipefail", "-c", script]
    output = subprocess.check_output(command, cwd=protected.directory, text=True)
    assert output.endswith(block(PROTOCOL, "RECEIPT_STATUS"))
    job = protected.coordinator.job("by-hand")
    next(job.watch())
    assert (job.weights()["w"], job.variates("a")["w"]) == (1.5, -3)


def test_a_site_trains_through_the_nginx_configuration(protected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        front = f"127.0.0.1:{probe.getsockname()[1]}"
    server = (
        block("docs/deployment.md", "grpc_pass")
        .replace("127.0.0.1:50051", protected.address)
        .replace("listen 443", f"listen {front}")
        .replace("/etc/fedscaffold", str(protected.credentials))
    )
    scratch = "".join(
        f"{kind}_temp_path {tmp_path};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(
        f"user root; daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
        f"http {{ access_log off; {scratch} {server} }}"
    )
    job = protected.coordinator.create_job("big", {"w": np.zeros(1 << 20)}, rounds=2, min_clients=1)
    protected.command(
        "member", "invite", "big", "a", "--address", protected.address, "--site-address", front
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"]) as nginx:
        try:
            with Client.from_file(tmp_path / "big-a.json", retry_timeout=30) as client:
                for round in client.rounds():
                    round.submit({"w": round.weights["w"] + 1}, lr_sum=1)
        finally:
            nginx.terminate()
    assert set(job.weights()["w"]) == {2}
