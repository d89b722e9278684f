"""The dashboard on a long job: .venv-dashboard/bin/python -m benchmarks.dashboard

One site trains one real round. Its records are then copied in the stopped service's database, with
other values for each site and round, since training them all would take hours.
"""

import argparse
import gzip
import json
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from playwright.sync_api import sync_playwright

from fedscaffold import Client, Coordinator, Evaluation, Job
from fedscaffold_service.report.timeline import Timeline
from fedscaffold_service.store.database import encode
from testbed.service import ServiceProcess

COMMAND = (sys.executable, "-m", "fedscaffold_service")
WEAK_SITE = "site 007"


def result_of(site: str, model: int) -> dict[str, Any]:
    reached = 0.55 if site == WEAK_SITE else 0.8 + int(site[-2:]) / 1000
    auc = 0.5 + (reached - 0.5) * model / (model + 300) + random.gauss(0, 0.005)
    return {"loss": 1.2 - auc, "examples": 100, "metrics": {"auc": auc}}


def train_round(address: str, job: Job, names: list[str]) -> None:
    model = job.status().model
    job.open_round(names)
    for name in names:
        with Client(address, job=job.name, name=name) as client:
            result = Evaluation(**result_of(name, model))
            round = next(client.rounds(evaluate=lambda _, result=result: result))
            moved = round.weights["w"] - round.correction["w"] + random.random()
            round.submit({"w": moved}, lr_sum=1, metrics={"loss": result.loss})
    assert len(job.close_round().counted) == len(names)


def lengthen(database: Path, rounds: int, names: list[str]) -> None:
    with closing(sqlite3.connect(database)) as db, db:
        job, text = db.execute("select job, record from history").fetchone()
        entry = json.loads(text)
        (real,) = entry["participants"]
        entry["participants"] = [real | {"name": name, "drift": random.random()} for name in names]
        db.execute("delete from history")
        for number in range(1, rounds + 1):
            results = {name: result_of(name, number) for name in names}
            for part in entry["participants"]:
                part["metrics"] = {"loss": results[part["name"]]["loss"]}
            entry |= {"sequence": number, "number": number, "unavailable": {}}
            entry["metrics"]["loss"] = sum(each["loss"] for each in results.values()) / len(names)
            db.execute(
                "insert into history (job, key, number, attempt, record) values (?, ?, ?, ?, ?)",
                (job, number, number, entry["attempt"], encode(entry)),
            )
            db.executemany(
                "insert into evaluations (job, key, member, record) values (?, ?, ?, ?)",
                [
                    (job, number, name, encode({"member": name, **result}))
                    for name, result in results.items()
                    if number < rounds
                ],
            )
        last = {"n": rounds}
        db.execute("update members set record = json_set(record, '$.counted_rounds', :n)", last)
        db.execute(
            "update jobs set record = json_set(record, '$.model', :n, '$.sequence', :n)", last
        )
        db.execute(
            "update models set key = :n, record = json_set(record, '$.number', :n) where key", last
        )


def cpu_of(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))


@contextmanager
def measured(what: str, **processes: psutil.Process) -> Iterator[list[str]]:
    started, before = time.monotonic(), {name: cpu_of(each) for name, each in processes.items()}
    notes: list[str] = []
    yield notes
    seconds = time.monotonic() - started
    cpu = ", ".join(f"{name} {cpu_of(each) - before[name]:.2f}" for name, each in processes.items())
    print(f"{what}: {seconds:.2f} s; CPU seconds: {cpu}", *notes, sep="; ", flush=True)


def refresh(url: str, have: str) -> tuple[dict[str, Any], str]:
    request = Request(f"{url}updates?job=long&have={have}", headers={"Accept-Encoding": "gzip"})
    with build_opener(ProxyHandler({})).open(request) as response:
        body = response.read()
        is_packed = response.headers["Content-Encoding"] == "gzip"
    return json.loads(gzip.decompress(body) if is_packed else body), f"{len(body):,} bytes"


def measure_browser(url: str, charts: int, screenshot: Path | None) -> None:
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        tab = browser.new_page(viewport={"width": 1280, "height": 900})
        tab.set_default_timeout(0)
        with measured(f"Chromium loads the page and draws {charts} charts", all=psutil.Process()):
            tab.goto(f"{url}?job=long")
            tab.locator(".plot .scatterlayer").nth(charts - 1).wait_for(state="attached")
        assert WEAK_SITE in tab.locator("#attention").inner_text()
        if screenshot:
            tab.screenshot(path=screenshot, full_page=True)


def measure(server: ServiceProcess, job: Job, names: list[str], screenshot: Path | None) -> None:
    command = [*COMMAND, "dashboard", "--listen", "127.0.0.1:0", "--address", server.address]
    with (
        psutil.Popen(command, stdout=subprocess.PIPE, text=True) as dashboard,
        ExitStack() as stack,
    ):
        stack.callback(dashboard.terminate)
        url = dashboard.stdout.readline().split()[-1]
        both = {"dashboard": dashboard, "service": psutil.Process(server.process.pid)}
        with measured("the first answer, with the latest results", **both):
            update, _ = refresh(url, "")
        with measured("the rest of the history", **both) as notes:
            while update["incomplete"]:
                update, _ = refresh(url, update["version"])
            notes.append(f"{dashboard.memory_info().rss >> 20} MiB resident")
        with measured("a later visitor's whole page", **both) as notes:
            update, size = refresh(url, "")
            notes.append(size)
        charts = len(update["drawings"])
        with measured("a refresh with nothing new", **both) as notes:
            notes.append(refresh(url, update["version"])[1])
        measure_browser(url, charts, screenshot)
        train_round(server.address, job, names)
        with measured("a refresh after a round", **both) as notes:
            notes.append(refresh(url, update["version"])[1])
    with measured("job status", all=psutil.Process()):
        command = [*COMMAND, "job", "status", job.name, "--address", server.address]
        assert WEAK_SITE in subprocess.check_output(command, text=True).partition("rounds done")[0]
    report = server.state_dir.with_name("report.html")
    with measured("job report", all=psutil.Process()) as notes:
        command = [*COMMAND, "job", "report", job.name, str(report), "--address", server.address]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        notes.append(f"{report.stat().st_size:,} bytes")
    with measured("the baseline: reading every site's every result", all=psutil.Process()):
        Timeline.read(job, "whole")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5000)
    parser.add_argument("--sites", type=int, default=200)
    parser.add_argument("--screenshot", type=Path)
    options = parser.parse_args()
    random.seed(0)
    names = [f"site {number:03}" for number in range(options.sites)]
    with (
        tempfile.TemporaryDirectory() as directory,
        ServiceProcess(Path(directory, "state")) as server,
        Coordinator(server.address) as coordinator,
    ):
        job = coordinator.create_job("long", {"w": [0.0]}, manual=True, presence_timeout=3600)
        for name in names:
            job.enroll(name)
        train_round(server.address, job, names[:1])
        server.stop()
        lengthen(server.state_dir / "state.sqlite", options.rounds, names)
        server.start()
        measure(server, job, names, options.screenshot)


if __name__ == "__main__":
    main()
