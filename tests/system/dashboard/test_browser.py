"""The pages in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest

from fedscaffold import Coordinator
from fedscaffold_service.report.page import comparison_page, page_saved_to
from testbed.service import ServiceProcess
from tests.support.dashboard import PASSWORD, running_dashboard
from tests.support.federation import Federation, filled
from tests.support.study import ARABIC, AUCS, MARKUP, MEAN_AUC, run_round
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 740}
PATIENCE_MS = 90_000


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on the PATH"
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def tab(browser):
    """Fails the test on a script's error, a breach of the page's policy, or a foreign request."""
    context = browser.new_context(viewport=DESKTOP)
    context.set_default_timeout(PATIENCE_MS)
    page, faults = context.new_page(), []
    own = ("http://127.0.0.1:", "file:", "data:")
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


@pytest.fixture(scope="module")
def url(service):
    with running_dashboard("--address", service.address, password=PASSWORD) as running:
        yield running


def log_in(tab, address):
    tab.goto(address)
    tab.get_by_label("password").fill(PASSWORD)
    tab.get_by_role("button", name="Log in").click()


def drawn(tab, chart, lines):
    """Waits until the chart has that many lines, and gives each one's points."""
    tab.locator(f"#{chart} .scatterlayer .trace").nth(lines - 1).wait_for(state="attached")
    points = tab.locator(f"#{chart}").evaluate("plot => plot.data.map(t => [t.x, t.y])")
    return [dict(zip(*each, strict=True)) for each in points]


def check_both_widths(tab, name):
    for width, size in (("desktop", DESKTOP), ("phone", PHONE)):
        tab.set_viewport_size(size)
        for plot in tab.locator(".plot").all():
            fitted = round(plot.bounding_box()["width"])
            sizes = ", ".join(f"svg.main-svg[width^='{fitted + off}']" for off in (-1, 0, 1))
            plot.locator(sizes).first.wait_for()
        assert tab.evaluate("document.documentElement.scrollWidth") <= size["width"]
        if folder := os.environ.get("SCREENSHOTS"):
            tab.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


def test_a_visitor_logs_in_finds_the_weak_site_and_sees_new_rounds(tab, url, federate):
    study = federate(name="sepsis & <b>shock", rounds=10, keep_models=3)
    run_round(study, AUCS)
    run_round(study, AUCS, failing={ARABIC: MARKUP})
    log_in(tab, url)
    tab.get_by_role("link", name="sepsis & <b>shock").click()
    assert "Lakeside: AUC is 0.55" in tab.locator("#attention .alert").inner_text()
    assert drawn(tab, "evaluation-0", 5)[-1] == pytest.approx({0: MEAN_AUC, 1: MEAN_AUC})
    tab.get_by_text("3 of 4 sites").click()

    run_round(study, dict.fromkeys(AUCS, 0.75))
    tab.locator("#attention .alert").wait_for(state="detached")
    lakeside = {0: 0.55, 1: 0.55, 2: 0.75}
    eventually(lambda: lakeside in drawn(tab, "evaluation-0", 5))
    assert drawn(tab, "evaluation-0", 5)[-1] == pytest.approx({0: MEAN_AUC, 1: MEAN_AUC, 2: 0.75})
    assert "Lakeside" in tab.locator("details[open]").inner_text()

    traces = tab.locator("#evaluation-0")
    traces.evaluate("p => Plotly.Fx.hover(p, [{curveNumber: 3, pointNumber: 0}])")
    assert MARKUP in traces.locator(".hovertext").text_content()
    assert tab.locator("main img, main a[href*='x.test'], .plot a").count() == 0

    study.job.rollback(1)
    tab.get_by_text("That undid rounds 2 to 3.").wait_for()
    tab.locator("#evaluation-0 .shapelayer path").wait_for()
    assert traces.evaluate("p => p.layout.shapes.map(s => [s.x0, s.x1])") == [[1.5, 3.5]]
    assert "Lakeside: AUC is 0.55" in tab.locator("#attention .alert").inner_text()
    check_both_widths(tab, "job")


def test_ticked_jobs_share_a_chart(tab, url, federate):
    studies = [federate(name=name) for name in ("first", "second")]
    log_in(tab, url)
    tab.get_by_label("Compare first").check()
    for study, auc in zip(studies, (0.7, 0.8), strict=True):
        run_round(study, {"a": auc})
    tab.get_by_role("row", name="second").get_by_role("cell", name="1", exact=True).wait_for()
    tab.get_by_label("Compare second").check()  # and the first tick has outlived that refresh
    check_both_widths(tab, "jobs")
    tab.get_by_role("button", name="Compare").click()
    assert drawn(tab, "curves-0", 2) == [{0: 0.8}, {0: 0.7}]
    check_both_widths(tab, "compared")


def test_a_site_in_a_crowd_can_be_picked_out_and_old_rounds_found(tab, url, federate):
    study = federate(name="crowd")
    run_round(study, {f"site {n}": 0.8 + n / 1000 for n in range(12)})
    for _ in range(21):
        run_round(study, {"site 0": 0.8})
    log_in(tab, f"{url}?job=crowd")
    tab.get_by_role("link", name="site 7").click()
    tab.locator("#evaluation .legend").first.get_by_text("site 7").wait_for()
    assert drawn(tab, "evaluation-0", 3)[1] == pytest.approx({0: 0.807})
    tab.get_by_role("link", name="Older").click()
    tab.get_by_text("12 of 12 sites").wait_for()


def test_the_page_says_that_the_service_is_down_and_recovers(tab, tmp_path):
    with (
        ServiceProcess(tmp_path / "state") as server,
        Coordinator(server.address) as coordinator,
        running_dashboard("--address", server.address) as address,
    ):
        study = Federation(server.address, coordinator.create_job("j", filled(0), manual=True))
        run_round(study, {"a": 0.7})
        tab.goto(f"{address}?job=j")
        drawn(tab, "evaluation-0", 2)
        server.kill()
        tab.get_by_text("The training service is not answering.").wait_for()
        assert drawn(tab, "evaluation-0", 2) == [{0: 0.7}] * 2
        server.start()
        run_round(study, {"a": 0.8})
        study.close()
        tab.locator("#progress").get_by_text("0.8 after round 1").wait_for()
        tab.locator("#outage").wait_for(state="hidden")
    tab.get_by_text("The dashboard is not answering.").wait_for()


def test_a_report_draws_from_its_one_file(tab, cli, federate, tmp_path):
    study = federate()
    run_round(study, AUCS, metrics={"loss": 1.7e308})
    cli("job", "report", study.job.name, "report.html")
    tab.goto((tmp_path / "report.html").as_uri())
    assert drawn(tab, "evaluation-0", 5)[-1] == pytest.approx({0: MEAN_AUC})
    assert drawn(tab, "training-0", 5)[-1] == pytest.approx({1: 1.7})
    assert tab.locator("#sites").get_by_text(MARKUP).count() == 1
    check_both_widths(tab, "report")


def test_a_saved_comparison_draws_from_its_one_file(tab, tmp_path):
    curves = {"distance": {"FedAvg": {1: 1, 2: 0.4}, "</script>": {1: 1, 2: 0.001}}}
    path = tmp_path / "comparison.html"
    with page_saved_to(path) as save:
        save(comparison_page("title", ["setting"], [["FedAvg"]], curves))
    tab.goto(path.as_uri())
    assert drawn(tab, "curves-0", 2) == list(curves["distance"].values())
