import asyncio
import ssl
from contextlib import closing

import pytest

from fedscaffold import Coordinator, Evaluation, InvalidRequest, ServiceUnavailable, Unauthenticated
from fedscaffold_service.cli.dashboard import WebOptions
from fedscaffold_service.jobs import reading
from fedscaffold_service.report.dashboard import viewer
from fedscaffold_service.report.dashboard.login import Logins
from tests.support.dashboard import PASSWORD, Visitor, running_dashboard
from tests.support.federation import Federation, filled, returning
from tests.support.pages import Html
from tests.support.study import AUCS, evaluate, run_round
from tests.support.waiting import eventually

ANY_PORT = ("--listen", "127.0.0.1:0")


@pytest.fixture(scope="module")
def url(deployment):
    keys = deployment.keys
    tls = ("--tls-cert", keys.server_certificate, "--tls-key", keys.server_key)
    flags = (*deployment.flags, *tls, "--host", "Service.Test")
    with running_dashboard(*flags, password=PASSWORD) as running:
        yield running


@pytest.fixture
def stranger(url, deployment):
    return Visitor(url, ssl.create_default_context(cafile=deployment.keys.ca))


@pytest.fixture
def visitor(stranger):
    assert stranger.request("/", {"password": PASSWORD}).status == 303
    return stranger


def new_study(deployment, name):
    job = deployment.coordinator.create_job(name, filled(0), manual=True, config={"k": "a-secret"})
    study = Federation(deployment.address, job)
    study.clients = {site: deployment.client(job, site) for site in AUCS}
    return study


def html_of(update):
    return Html("".join(section["html"] or "" for section in update["sections"]))


def test_nothing_is_shown_before_a_login_or_after_it_ends(stranger):
    assert "password" in stranger.request("/").text
    assert stranger.request("/updates").status == 401
    assert stranger.request("/", {"password": "a wrong password"}).status == 403
    assert stranger.request("/", {"password": "x" * 5000}).status == 413
    assert stranger.request("/updates", Cookie=f"{stranger.address}=made-up").status == 401
    entered = stranger.request("/?job=a", {"password": f"{PASSWORD} ".replace("ö", "o\u0308")})
    assert entered.getheader("Location") == "./?job=a"
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(
        entered.getheader("Set-Cookie").split("; ")
    )
    assert stranger.request("/updates").status == 200
    stranger.request("/logout", {})
    assert stranger.request("/updates").status == 401


def test_a_login_lasts_twelve_hours():
    now = 0
    logins = Logins(PASSWORD, lambda: now)
    cookie = asyncio.run(logins.log_in(PASSWORD))
    now = 12 * 3600 - 1
    assert logins.admits(cookie)
    assert "restarted" in Logins(PASSWORD, lambda: 60).why_out(cookie)
    now += 1
    assert not logins.admits(cookie)
    assert "lasts 12 hours" in logins.why_out(cookie)


def test_the_form_says_why_it_is_back_but_not_after_logging_out(visitor):
    cookie = visitor.headers["Cookie"]
    visitor.request("/logout", {})
    assert "alert" not in visitor.request("/").text.partition("</style>")[2]
    assert "was restarted" in visitor.request("/", Cookie=cookie).text


@pytest.mark.parametrize(
    ("saved", "typed"),
    [
        ("\ufeffa long password\r\n", "a long password"),
        ("a\u00a0long password\u00a0\n\n", "a long password"),
        ("a long password", "a\u202flong password"),
        ("a long password\n# for the study\n", None),
        ("a long\u200b password", None),
        ("a long\tpassword", None),
        ("é" * 2000, None),
    ],
)
def test_a_password_file_works_or_is_refused_at_the_start(tmp_path, saved, typed):
    (file := tmp_path / "password.txt").write_bytes(saved.encode())
    options = WebOptions(password_file=file)
    if typed is None:
        with pytest.raises(InvalidRequest, match="one line of"):
            options.logins(required=True)
    else:
        assert asyncio.run(options.logins(required=True).log_in(typed))


def test_a_host_that_the_certificate_lacks_is_refused_at_the_start(cli, deployment):
    keys = deployment.keys
    tls = ("--tls-cert", keys.server_certificate, "--tls-key", keys.server_key)
    line = cli.error("dashboard", *ANY_PORT, *tls, "--host", "study.example.org")
    assert "at 'study.example.org', since it is for " in line
    assert "'service.test'" in line


def test_a_foreign_host_is_refused(visitor):
    def status(host):
        return visitor.request("/updates", Host=host).status

    assert set(map(status, ["localhost:1", "[::1]:1", "service.test", "SERVICE.test."])) == {200}
    assert set(map(status, ["other.test", "localhost.other.test:1", "localhost:1@x", ""])) == {400}


def test_no_token_or_config_reaches_the_browser(visitor, deployment):
    run_round(new_study(deployment, "private"), AUCS)
    responses = [visitor.request(path) for path in ("/", "/updates", "/updates?job=private")]
    seen = "".join(f"{each.headers}{each.text}" for each in responses)
    assert "Lakeside" in seen
    for secret in (deployment.admin_token, deployment.viewer_token, "a-secret", PASSWORD):
        assert secret not in seen


def test_a_viewers_report_says_why_it_has_no_calibration_plot(cli, deployment):
    study = new_study(deployment, "calibrated")
    for name in AUCS:
        evaluate(study, name, 0, Evaluation.from_scores([0, 1] * 20, [0.2, 0.7] * 20))
    study.run_round({"Lakeside": returning(1)})
    flags = (*deployment.flags, "--token-file", deployment.keys.viewer_token)
    assert "no calibration plot" in cli("job", "report", "calibrated", "report.html", *flags)


def test_a_refresh_brings_only_what_is_new(visitor, deployment):
    study = new_study(deployment, "live")
    for _ in range(3):
        run_round(study, AUCS)
    version = visitor.update(job="live")["version"]
    assert visitor.update(job="live", have=version) == {"version": version, "incomplete": False}
    run_round(study, AUCS)
    update = visitor.update(job="live", have=version)
    lines = update["drawings"]["evaluation-0"]["lines"]
    assert [(each["keep"], each["line"]["rounds"]) for each in lines] == [(3, [3])] * 5
    assert {"id": "evaluation", "html": None} in update["sections"]


def test_a_job_made_again_shows_nothing_of_the_deleted_one(visitor, deployment):
    study = new_study(deployment, "again")
    run_round(study, AUCS)
    assert visitor.update(job="again")["drawings"]
    study.job.delete()
    assert "No such job" in html_of(visitor.update(job="again")).text
    deployment.coordinator.create_job("again", filled(0))
    assert visitor.update(job="again")["drawings"] == {}


def test_odd_addresses_get_a_page(visitor, deployment):
    run_round(new_study(deployment, "odd"), AUCS)
    for query in ({"last": "-1"}, {"last": "0"}, {"last": "9" * 5000}, {"site": "nobody"}):
        assert "4 of 4 sites" in html_of(visitor.update(job="odd", **query)).text
    for query in ({"job": ""}, {"job": "\0<img>"}):
        assert "No such job" in html_of(visitor.update(**query)).text
    compared = html_of(visitor.update(compare=["odd", "gone"]))
    assert ("There is no job gone." in compared.text, compared.rows[1][0]) == (True, "odd")
    assert "10 jobs at the most" in html_of(visitor.update(compare=range(11))).text


def test_a_rotation_of_the_viewer_token_goes_unnoticed(visitor, deployment, command):
    old = deployment.new_coordinator(deployment.viewer_token)

    def is_rotated():
        assert "outage" not in visitor.update()
        try:
            old.jobs()
        except Unauthenticated:
            return True

    assert command("token", "rotate-viewer", "--credentials", deployment.keys.path).status == 0
    eventually(is_rotated)
    assert "outage" not in visitor.update()


@pytest.mark.slow
def test_a_token_that_stays_refused_is_explained(visitor, deployment):
    token = deployment.keys.viewer_token
    before = token.read_bytes()
    token.write_text("fedscaffold-viewer.too-short")
    eventually(lambda: "no longer takes the dashboard's" in visitor.update().get("outage", ""))
    token.write_bytes(before)
    eventually(lambda: "version" in visitor.update())


def test_a_call_that_a_living_service_never_answers_is_given_up(service, job, monkeypatch):
    async def silence(*_):
        await asyncio.Event().wait()

    choice = viewer.PageChoice(job.name)
    with closing(viewer.Viewer(lambda: Coordinator(service.address, retry_timeout=0))) as pages:
        with monkeypatch.context() as patch:
            patch.setattr(viewer, "_ANSWER_SECONDS", 0.3)
            patch.setattr(reading, "members", silence)
            with pytest.raises(ServiceUnavailable, match="has not answered"):
                pages.page(choice)
        assert pages.page(choice).title == job.name


def test_it_will_not_start_without_the_protection_that_it_needs(cli, deployment, monkeypatch):
    # It has no password either, so nothing listens even if this guard fails.
    assert "needs TLS" in cli.error("dashboard", "--listen", "0.0.0.0:0")
    assert "needs a password" in cli.error("dashboard", *ANY_PORT, *deployment.flags)
    assert "needs a password" in cli.error("dashboard", *ANY_PORT, "--host", "study.example.org")
    no_token = ("--address", deployment.address, "--tls-ca", deployment.keys.ca)
    assert "give the viewer token" in cli.error("dashboard", *ANY_PORT, *no_token)
    monkeypatch.setenv("FEDSCAFFOLD_DASHBOARD_PASSWORD", "")
    assert "12 to 256 characters" in cli.error("dashboard", *ANY_PORT)
