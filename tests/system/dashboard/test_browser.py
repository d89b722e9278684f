"""The pages in headless Chromium."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from fedscaffold import Coordinator
from fedscaffold_service.report.page import comparison_page, page_saved_to
from testbed.service import ServiceProcess
from tests.support.dashboard import PASSWORD, running_dashboard
from tests.support.federation import Federation, filled
from tests.support.study import ARABIC, AUCS, MARKUP, MEAN_AUC, run_round
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 740}
A4_WIDTH = 718  # in pixels, between margins of 1 cm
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
    assert "Lakeside: AUC is 0.55 after round 1" in tab.locator("#attention .alert").inner_text()
    assert drawn(tab, "evaluation-0", 5)[-1] == pytest.approx({0: MEAN_AUC, 1: MEAN_AUC})
    tab.get_by_text("3 of 4 sites", exact=True).click()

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
    assert "Lakeside: AUC is 0.55 after round 1" in tab.locator("#attention .alert").inner_text()
    check_both_widths(tab, "job")


def test_ticked_jobs_share_a_chart(tab, url, federate):
    names = [f"{'sepsis_in_intensive_care_' * 2}learning_rate_0.00{n}" for n in (1, 3)]
    studies = [federate(name=name) for name in names]
    log_in(tab, url)
    tab.get_by_label(f"Compare {names[0]}").check()
    for study, auc in zip(studies, (0.7, 0.8), strict=True):
        run_round(study, {"a": auc})
    tab.get_by_role("row", name=names[1]).get_by_role("cell", name="1", exact=True).wait_for()
    tab.get_by_label(f"Compare {names[1]}").check()  # and the first tick has outlived that refresh
    check_both_widths(tab, "jobs")
    tab.get_by_role("button", name="Compare").click()
    assert drawn(tab, "curves-0", 2) == [{0: 0.8}, {0: 0.7}]
    check_both_widths(tab, "compared")
    for cell in tab.locator("#comparison td").all():  # on the phone, nothing is out of view
        assert cell.evaluate("c => c.scrollWidth <= c.clientWidth && c.offsetWidth < 390")
    studies[0].job.delete()
    tab.get_by_text(f"There is no job {names[0]}.").wait_for()
    assert "0.8 (mean of sites, for the initial model" in tab.locator("#comparison").inner_text()
    tab.go_back()
    tab.locator("input:checked").wait_for()
    assert tab.locator("input:checked").input_value() == names[1]


def test_a_site_in_a_crowd_can_be_picked_out_and_old_rounds_found(tab, url, federate):
    study = federate(name="crowd")
    run_round(study, {f"site {n}": 0.8 + n / 1000 for n in range(12)})
    for _ in range(21):
        run_round(study, {"site 0": 0.8})
    log_in(tab, f"{url}?job=crowd")
    tab.get_by_role("link", name="site 7").click()
    tab.locator("#evaluation .legend").first.get_by_text("site 7").wait_for()
    assert drawn(tab, "evaluation-0", 4)[1] == pytest.approx({0: 0.807})
    tab.get_by_role("link", name="Older").click()
    tab.locator("#rounds").get_by_text("12 of 12 sites").wait_for()
    study.job.record_metrics(1, {"f1": 0.25})  # long after that model's time
    tab.locator("#evaluation").get_by_role("heading", name="f1").wait_for()


def test_a_job_that_waits_for_a_site_says_so_on_a_phones_first_screen(tab, url, federate):
    study = federate(name="waits", manual=False, rounds=9, min_clients=3, presence_timeout=1)
    study.join("Eastfield", "Harbour", "Lakeside").answer("Eastfield", "Harbour", "Lakeside")
    study.die("Lakeside")
    study.answer("Eastfield", "Harbour")
    tab.set_viewport_size(PHONE)
    log_in(tab, url)
    tab.get_by_role("row", name="waits").get_by_text("Waiting for a site").wait_for()
    tab.get_by_role("link", name="waits").click()
    for text in ("Waiting for Lakeside, for", "Since", "What to do"):
        box = tab.locator("#lead .notice").get_by_text(text).bounding_box()
        assert box["y"] + box["height"] < PHONE["height"]
    assert tab.title().startswith("Waiting for a site: waits")
    check_both_widths(tab, "waiting")


def test_a_restarted_dashboard_says_why_it_asks_for_the_password_again(tab, service):
    with running_dashboard("--address", service.address, password=PASSWORD) as address:
        log_in(tab, address)
        tab.get_by_role("heading", name="Jobs").wait_for()
    same_port = ("--listen", urlsplit(address).netloc)
    with running_dashboard("--address", service.address, *same_port, password=PASSWORD):
        tab.get_by_text("The dashboard was restarted").wait_for()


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


def test_a_printed_report_has_every_round_and_column(tab, cli, federate, tmp_path):
    study = federate(algorithm="fedavg")  # with no drift, the loss has the screen's whole width
    for number in range(20):
        aucs = dict.fromkeys(["St Mary", "Lakeside", "Harbour"], 0.9 - abs(number - 11) / 50)
        run_round(study, aucs, metrics={"loss": abs(number - 11)})
    cli("job", "report", study.job.name, "report.html")
    tab.goto((tmp_path / "report.html").as_uri())
    drawn(tab, "effort-2", 1)
    ticks = tab.locator("#effort-0 .ytick").all_text_contents()
    assert ticks == ["0", "1", "2", "3"]
    if folder := os.environ.get("SCREENSHOTS"):
        tab.pdf(path=Path(folder, "report.pdf"), format="A4")
    # A browser lays the page out for the paper, and gives the charts no turn to be drawn again.
    tab.emulate_media(media="print")
    beyond = tab.evaluate(
        """width => {
            document.body.style.width = `${width}px`;
            const edge = each => (each.closest(".plot") ?? document.body).getBoundingClientRect();
            return [...document.querySelectorAll(".js-line, td")]
                .filter(each => each.getBoundingClientRect().right > edge(each).right)
                .map(each => each.outerHTML);
        }""",
        A4_WIDTH,
    )
    assert beyond == []


def test_a_saved_comparison_draws_from_its_one_file(tab, tmp_path):
    curves = {"distance": {"FedAvg": {1: 1, 2: 0.4}, "</script>": {1: 1, 2: 0.001}}}
    path = tmp_path / "comparison.html"
    with page_saved_to(path) as save:
        save(comparison_page("title", ["setting"], [["FedAvg"]], curves))
    tab.goto(path.as_uri())
    assert drawn(tab, "curves-0", 2) == list(curves["distance"].values())
