import json
import re
from pathlib import Path

import pytest
import typer

from fedscaffold import TLS, Client, Coordinator, InvalidRequest, LimitExceeded, Unauthenticated
from fedscaffold._contract.address import Address
from fedscaffold_service.cli import app
from fedscaffold_service.cli.service import serve
from fedscaffold_service.limits import Limits
from fedscaffold_service.rpc.rotation import Credentials
from fedscaffold_service.rpc.server import check_exposure
from fedscaffold_service.settings import Protection, Settings
from testbed.service import ServiceProcess
from tests.support.deployment import WEIGHTS
from tests.support.repository import ROOT

pytestmark = pytest.mark.usefixtures("no_way_out")


TOKEN = "t" * 32
FILES = {"certificate": Path("server.crt"), "key": Path("server.key")}


@pytest.fixture
def settings_of(command, monkeypatch):
    """What `serve` would run with, or else its error. Nothing listens."""
    seen = []

    async def record(settings):
        Credentials(settings.protection)
        seen.append(settings)

    monkeypatch.setattr(serve, "_serve", record)
    monkeypatch.setattr(serve, "configure_logging", lambda **options: None)
    return lambda *flags: command("serve", *flags).err or seen.pop()


@pytest.mark.parametrize("listen", ["0.0.0.0:1", "[::]:1", "service.test:1"])
def test_beyond_loopback_takes_tls_and_credentials_or_insecure(listen, caplog):
    def check(insecure=False, **protection):
        where = {"listen": Address.parse(listen), "state_dir": Path()}
        check_exposure(Settings(**where, insecure=insecure, protection=Protection(**protection)))

    for protection, lacking in [
        ({}, "TLS and credentials"),
        (FILES, "credentials"),
        ({"admin_token": TOKEN}, "TLS"),
    ]:
        with pytest.raises(InvalidRequest, match=f"needs {lacking}:"):
            check(**protection)
        check(insecure=True, **protection)
        assert caplog.messages[-1].endswith(f"without {lacking}")
    check(admin_token=TOKEN, **FILES)


def test_by_default_it_listens_on_loopback_with_the_default_limits(settings_of):
    settings = settings_of()
    assert (settings.listen.is_loopback, settings.limits) == (True, Limits())


@pytest.mark.parametrize("limit", vars(Limits()))
def test_each_limit_has_a_flag_and_a_variable(settings_of, monkeypatch, limit):
    flag = f"--{limit.replace('_', '-')}"
    assert settings_of(flag, "7").limits == Limits(**{limit: 7})
    for wrong in ("-1", "nan", "many", *([] if limit == "max_lanes" else ["0"])):
        assert flag in settings_of(flag, wrong)
    monkeypatch.setenv(f"FEDSCAFFOLD_{limit.upper()}", "9")
    assert settings_of().limits == Limits(**{limit: 9})


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2**31), ("1.5 mb", 1_500_000), (" 9B ", 9)])
def test_a_size_may_have_a_unit(settings_of, text, size):
    assert settings_of("--max-model-bytes", text).limits.max_model_bytes == size


@pytest.mark.parametrize("token", ["", "hunter2"])
def test_an_empty_or_guessable_admin_token_stops_the_start(settings_of, monkeypatch, token):
    monkeypatch.setenv("FEDSCAFFOLD_ADMIN_TOKEN", token)
    error = settings_of()
    assert error.startswith("error: the ")
    assert "hunter2" not in error


def test_half_a_setup_stops_the_start(settings_of, tmp_path):
    assert "together" in settings_of("--tls-cert", "a.crt")
    assert "--mutual-tls needs" in settings_of("--mutual-tls")
    assert "admin token" in settings_of("--tls-cert", "a", "--tls-key", "b", "--client-ca", "c")
    assert "`fedscaffold init`" in settings_of("--credentials", tmp_path / "absent")
    assert "admin.token" in settings_of("--credentials", tmp_path)


@pytest.mark.slow
def test_a_served_process_logs_json_without_secrets_and_keeps_tokens_over_a_restart(
    command, tmp_path
):
    command("init", "--credentials", keys := tmp_path / "keys")
    tls, admin = TLS(ca=keys / "ca.crt"), (keys / "admin.token").read_text().strip()
    env = {"FEDSCAFFOLD_CREDENTIALS": str(keys), "FEDSCAFFOLD_LOG_FORMAT": "json"}
    with (
        ServiceProcess(tmp_path / "state", "--max-jobs", 1, env=env) as service,
        Coordinator(service.address, token=admin, tls=tls) as coordinator,
    ):
        job = coordinator.create_job("j", WEIGHTS)
        with pytest.raises(LimitExceeded):
            coordinator.create_job("k", WEIGHTS)
        kept, revoked = job.issue_token("a"), job.issue_token("b")
        job.revoke_token("b")
        service.restart()
        Client(service.address, job="j", name="a", token=kept, tls=tls).close()
        with pytest.raises(Unauthenticated):
            Client(service.address, job="j", name="b", token=revoked, tls=tls)
        assert "uses TLS" in command("job", "list", "--address", service.address).err
        assert service.stop() == 0
    log = service.log.read_text()
    records = [json.loads(line) for line in log.splitlines()]
    told = [(record.get("event"), record.get("member")) for record in records]
    assert {("created", None), ("enrolled", "a"), ("refused", None)} <= set(told)
    assert not any(secret[-43:] in log for secret in (admin, kept, revoked))


def test_the_reference_has_every_setting_and_no_other():
    def variables(command):
        yield from (p.envvar for p in command.params if p.envvar)
        for inner in getattr(command, "commands", {}).values():
            yield from variables(inner)

    page = (ROOT / "docs/reference.md").read_text()
    documented = {
        f"FEDSCAFFOLD_{'DASHBOARD_' * section.startswith('The dashboard')}{name}"
        for section in page.split("\n### ")
        for flag in re.findall(r"^\| `--([a-z-]+)", section, re.MULTILINE)
        for name in [flag.replace("-", "_").upper()]
    }
    assert documented == set(variables(typer.main.get_command(app)))


def test_a_typed_state_directory_outranks_a_clusters_variables(settings_of, monkeypatch):
    monkeypatch.setenv("FEDSCAFFOLD_DATABASE", "postgresql://service@database.test/jobs")
    monkeypatch.setenv("FEDSCAFFOLD_BLOBS", "s3://bucket")
    monkeypatch.setenv("FEDSCAFFOLD_STATE_DIR", "unused")
    assert settings_of().blobs == "s3://bucket"
    single = settings_of("--state-dir", "single")
    assert (single.state_dir, single.database, single.blobs) == (Path("single"), None, None)
    assert "either" in settings_of("--state-dir", "single", "--blobs", "s3://bucket")
