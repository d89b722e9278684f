import json
import socket
import stat

import pytest
import trustme

from fedscaffold import Client, InvalidRequest, Unauthenticated
from fedscaffold_service.rpc.standard import Health
from tests.support.deployment import WEIGHTS, Deployment
from tests.support.stand_ins import dead_port, grpc_server, http_proxy

pytestmark = pytest.mark.usefixtures("no_way_out")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("mutual"), mutual_tls=True) as running:
        yield running


@pytest.fixture
def job(deployment, job_name):
    return deployment.coordinator.create_job(job_name, WEIGHTS, min_clients=1, rounds=1)


@pytest.fixture
def invite(command, deployment, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, *flags: command(
        "member", "invite", job.name, name, *deployment.flags, *flags
    )


@pytest.fixture
def invitation(invite, job, tmp_path):
    assert invite("a").status == 0
    return tmp_path / f"{job.name}-a.json"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def failing_step(outcome):
    last = outcome.out.splitlines()[-1]
    assert (outcome.status, last.split()[1]) == (1, "FAILED"), outcome.out
    return last.split()[0], last


def test_one_private_file_is_all_that_a_site_needs(invitation, job):
    assert stat.S_IMODE(invitation.stat().st_mode) == 0o600
    with Client.from_file(invitation, examples=5) as client:
        for round in client.rounds():
            round.submit({"w": round.weights["w"] + 2}, lr_sum=1)
    assert job.weights()["w"].tolist() == [2, 2, 2]


def test_inviting_again_ends_the_first_invitation_with_its_certificate(invitation, invite):
    (first := invitation.with_name("first.json")).write_text(invitation.read_text())
    outcome = invite("a")
    assert json.loads(invitation.read_text())["token"] not in outcome.out + outcome.err
    Client.from_file(invitation).close()
    for options in ({}, {"token": None}):
        with pytest.raises(Unauthenticated):
            Client.from_file(first, **options)


def test_an_invitation_that_cannot_be_made_leaves_the_old_token_and_other_files(
    invitation, invite, tmp_path
):
    (tmp_path / "notes.txt").write_text("mine")
    for flags, message in [
        (["-o", "absent/a.json"], "absent/a.json: No such file"),
        (["-o", "notes.txt"], "not this member's invitation"),
        (["--site-address", "other.test:443"], "init --host other.test"),
    ]:
        assert message in invite("a", *flags).err
    assert {path.name for path in tmp_path.iterdir()} == {invitation.name, "notes.txt"}
    assert (tmp_path / "notes.txt").read_text() == "mine"
    Client.from_file(invitation).close()


def test_a_name_cannot_steer_the_file_elsewhere(invite, job, tmp_path):
    invite("../../x")
    assert [path.name for path in tmp_path.iterdir()] == [f"{job.name}-..%2F..%2Fx.json"]


@pytest.mark.parametrize("stem", ["Больница" * 6, "病" * 255, "../" * 80], ids=len)
def test_long_names_get_files_of_their_own(invite, job, tmp_path, stem):
    for name in (f"{stem}1", f"{stem}2"):
        invite(name)
    for path in tmp_path.iterdir():
        assert stem[:30].replace("../", "___") in path.name
        Client.from_file(path).close()
    assert set(job.status().members) == {f"{stem}1", f"{stem}2"}


def test_a_token_admits_a_name_as_it_was_typed(invite, job, tmp_path):
    invite("\u0646\u0627\u0645\u0647\u200c\u0647\u0627\u00a01")
    (path,) = tmp_path.iterdir()
    Client.from_file(path).close()
    assert list(job.status().members) == ["\u0646\u0627\u0645\u0647\u200c\u0647\u0627 1"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_invitation_saved_on_windows_still_works(invitation, encoding):
    invitation.write_text(invitation.read_text(), encoding, newline="\r\n")
    with Client.from_file(invitation) as client:
        assert client.name == "a"


def test_a_damaged_invitation_is_explained_without_its_secrets(invitation):
    text = invitation.read_text()
    content = json.loads(text)
    for damaged, message in [
        (text[:-40], "is not JSON"),
        ("[]", "not written by"),
        (json.dumps(content | {"version": 2}), "upgrade"),
        (json.dumps(content | {"job": None}), "lacks the string 'job'"),
        (json.dumps(content | {"tls": {"ca": "x"}}), "not a PEM certificate"),
    ]:
        invitation.write_text(damaged)
        with pytest.raises(InvalidRequest, match=message) as caught:
            Client.from_file(invitation)
        assert content["token"] not in repr(caught.value) + repr(caught.value.__context__)


def test_health_passes_each_step_and_enrolls_nobody(command, invitation, job):
    outcome = command("health", invitation)
    steps = ["address", "proxy", "TLS", "service", "credentials"]
    assert [line.split()[:2] for line in outcome.out.splitlines()] == [[s, "ok"] for s in steps]
    assert (outcome.status, job.status().enrolled) == (0, 0)


def test_health_takes_the_services_own_environment(command, deployment, monkeypatch):
    monkeypatch.setenv("FEDSCAFFOLD_ADDRESS", deployment.address)
    monkeypatch.setenv("FEDSCAFFOLD_CREDENTIALS", str(deployment.keys.path))
    assert "they admit the coordinator" in command("health").out
    monkeypatch.setenv("FEDSCAFFOLD_TOKEN", "wrong")
    assert failing_step(command("health"))[0] == "credentials"


def test_health_names_a_revoked_token(command, deployment, invitation, job):
    assert command("token", "revoke", job.name, "a", *deployment.flags).status == 0
    assert failing_step(command("health", invitation))[0] == "credentials"
    edit(invitation, token=command("token", "issue", job.name, "a", *deployment.flags).out)
    assert command("health", invitation).status == 0


def test_health_names_a_closed_port_and_an_unknown_name(command, invitation, monkeypatch):
    with dead_port() as address:
        edit(invitation, address=address)
        assert failing_step(command("health", invitation))[0] == "address"

    def unknown(*arguments):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    step, line = failing_step(command("health", invitation))
    assert (step, "not found in DNS" in line) == ("address", True)


def test_health_fails_while_a_replica_cannot_reach_its_database(command, invitation, monkeypatch):
    async def cut_off(self, call):
        return await check(Health([], lambda: False), call)

    check = Health.Check
    monkeypatch.setattr(Health, "Check", cut_off)
    with Deployment(invitation.parent) as replica:
        step, line = failing_step(command("health", *replica.flags))
    assert (step, "cannot reach its database" in line) == ("service", True)


def test_health_names_each_tls_failure(command, invitation):
    tls = json.loads(invitation.read_text())["tls"]
    edit(invitation, tls=tls | {"ca": trustme.CA().cert_pem.bytes().decode()})
    assert failing_step(command("health", invitation))[0] == "TLS"
    for without in ({"ca": tls["ca"]}, None):
        edit(invitation, tls=without)
        assert failing_step(command("health", invitation))[0] == "TLS"
    with grpc_server() as plain, dead_port(accepts=True) as silent:
        edit(invitation, tls=tls, address=plain)
        assert "does not use TLS" in failing_step(command("health", invitation))[1]
        edit(invitation, address=silent)
        assert "no answer" in failing_step(command("health", invitation, "--timeout", 0.3))[1]


def test_health_goes_through_a_proxy_and_names_one_that_fails(
    command, deployment, invitation, invite, monkeypatch
):
    invite("a", "--site-address", "service.test:443")
    assert failing_step(command("health", invitation))[0] == "proxy"  # conftest's closed port
    with http_proxy(deployment.address, status=407) as (url, _):
        monkeypatch.setenv("https_proxy", url.replace("//", "//user:hunter2@"))
        outcome = command("health", invitation)
        step, line = failing_step(outcome)
        assert (step, "407" in line, "hunter2" in outcome.out) == ("proxy", True, False)
    with http_proxy(deployment.address) as (url, requests):
        monkeypatch.setenv("https_proxy", url)
        assert command("health", invitation).status == 0
    assert set(requests) == {"service.test:443"}


def test_a_token_given_for_an_invitation_is_not_repeated(command, deployment, job_name):
    job = deployment.coordinator.create_job(job_name, WEIGHTS)
    for token in (deployment.admin_token, job.issue_token("a")):
        outcome = command("health", token)
        assert (outcome.status, token[-43:] in outcome.out + outcome.err) == (1, False)
