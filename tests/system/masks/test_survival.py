"""A masked job outlasts any fault at any step of a sum, and still agrees with the reference."""

import multiprocessing
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedscaffold import Client, Coordinator, Evaluation, FedScaffoldError
from tests.support.repository import ROOT
from tests.support.serving import blobs_in, serving
from tests.support.waiting import eventually
from tests.system.faults.power_cut import DoomedService
from tests.system.masks.conftest import Sites
from tests.system.masks.middle import Cut, Middle
from tests.system.masks.reference import SIZE, assert_agrees, optimum, quadratics

STEPS = ["offer", "mask", "words", "reveal", "seed"]
SUMS = {"enrollment": 1, "evaluation": 2, "round": 3, "final evaluation": 6}
"""Each one's place among a site's offers."""


def restarts(job):
    return [each.variates_restarted for each in job.history() if each.variates_restarted]


def whole_part(client, problem):
    site = problem[client.name]
    client.submit_sums({"b": site.b}, examples=site.examples)
    result = Evaluation(loss=0, examples=site.examples, sums={"a": site.a})
    client.totals()
    for round in client.rounds(evaluate=lambda _: result):
        site.answer(round)


def in_its_own_process(address, job, name, folder):
    with Client(address, job=job, name=name, state_dir=folder) as client:
        whole_part(client, quadratics("abc"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", SUMS)
@pytest.mark.parametrize("step", STEPS)
def test_a_site_that_is_killed_at_any_step_of_any_sum_comes_back(masked, middle, kind, step):
    problem, sites = quadratics("abc"), masked(through=middle, rounds=2, sums={"b": SIZE})
    forks, offers, killed = multiprocessing.get_context("forkserver"), [], threading.Event()

    def start():
        given = middle.address, sites.job.name, "a", sites.folder / "a"
        (process := forks.Process(target=in_its_own_process, args=given, daemon=True)).start()
        return process

    def kill_there(call):
        if call.method == "CheckAccess" or call.member != "a" or killed.is_set():
            return
        if call.step == "offer" and not call.answers:
            offers.append(call.first.offer.statement)
        said = call.first.words if call.step == "words" else call.first
        is_its = (
            len(offers) >= SUMS[kind]
            and getattr(said, "exchange_key", b"") in offers[SUMS[kind] - 1]
        )
        if call.step == step and is_its and (call.answers or step != "offer"):
            first.kill()
            killed.set()
            raise Cut

    middle.before = middle.after = kill_there
    first = start()
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(sites.each, lambda client: whole_part(client, problem), "bc")
        assert killed.wait(60)
        second = start()
        others.result()
    second.join(60)
    assert (second.exitcode, sites.job.wait(60).model, restarts(sites.job)) == (0, 2, [])
    assert_agrees(problem, sites.job)
    assert_allclose(sites.job.totals().sums["b"], sum(site.b for site in problem.values()))
    assert_allclose(sites.job.totals(2).sums["a"], sum(site.a for site in problem.values()))


class Restartable(ExitStack):
    """A service behind a proxy, so that it keeps its address, with a job of three sites."""

    def __init__(self, tmp_path, **options):
        super().__init__()
        self.state_dir, self._running = tmp_path / "state", self.enter_context(ExitStack())
        self.middle = self.enter_context(Middle())
        self._options, self._folder, self.sites = options, tmp_path, None

    def start(self, service=None):
        """Stops the last one, and starts what `service` makes or else a sound one."""
        self._running.close()
        self.service = self._running.enter_context(
            service() if service else serving(self.state_dir)
        )
        address = getattr(self.service, "address", self.service)
        self.middle.point_at(address)
        coordinator = self._running.enter_context(Coordinator(address, retry_timeout=0))
        self.job = coordinator.create_job(
            "j", {"w": np.zeros(SIZE)}, secure_aggregation=True, exist_ok=True, **self._options
        )
        if self.sites is None:
            self.sites = Sites(self.middle.address, self.job, self._folder)
            self.callback(self.sites.crash)
        self.sites.job = self.job
        return self


def play_round(sites, problem):
    for name, site in problem.items():
        site.answer(sites.fetch(name))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_power_cut_at_any_step_of_a_round_loses_no_update_and_leaves_no_file(tmp_path):
    problem, step, has_crashed = quadratics("abc"), 0, True
    while has_crashed:
        (folder := tmp_path / str(step)).mkdir()
        with (
            Restartable(folder, rounds=2, sites=list("abc")) as running,
            ThreadPoolExecutor(1) as pool,
        ):
            running.start()
            running.start(lambda running=running, step=step: DoomedService(running.state_dir, step))
            doomed = running.service
            running.sites.join(*"abc")
            doomed.arm()
            training = pool.submit(running.sites.train, problem)

            def is_over(doomed=doomed, job=running.job):
                with suppress(FedScaffoldError):
                    return job.status().model
                return not doomed.process.is_alive()

            eventually(is_over)
            has_crashed = (
                len(doomed.steps()) > step and "after deletion" not in doomed.steps()[:step]
            )
            running.start()
            training.result()
            assert_agrees(problem, running.job)
            assert [each.attempt for each in running.job.history()] == [1, 1], step
            eventually(lambda: len(blobs_in(running.state_dir)) == 4)  # three models, and the sum
        step += 1
    assert step > 20


def test_a_lost_folder_starts_all_variates_afresh_and_the_history_says_why(masked):
    problem, sites = quadratics("abc"), masked(rounds=3).join(*"abc")
    play_round(sites, problem)
    sites.await_model(1)
    sites.join("b")
    shutil.rmtree(sites.folder / "a")
    sites.join("a").train(problem)
    assert restarts(sites.job) == ["member 'a' no longer has its own"]
    assert_agrees(problem, sites.job)


def test_a_damaged_variate_counts_as_lost(masked):
    problem, sites = quadratics("abc"), masked(rounds=2).join(*"abc")
    play_round(sites, problem)
    sites.await_model(1)
    (path,) = (sites.folder / "a").rglob("*.npz")
    data = path.read_bytes()
    start = data.index(b"\n", data.index(b"'descr'")) + 1
    path.write_bytes(data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :])
    sites.join("a").train(problem)
    assert restarts(sites.job) == ["member 'a' no longer has its own"]
    assert_agrees(problem, sites.job)


def test_a_silent_site_is_left_out_without_the_others_training_again(masked, middle):
    problem = quadratics("abcd")
    sites = masked(None, "abcd", through=middle, rounds=1, quorum=3, presence_timeout=1.5)

    def silence(call):
        if (
            call.method != "CheckAccess"
            and call.member == "d"
            and call.step != "offer"  # whose answer may come after another site's roster
            and any(c.step == "mask" for c in middle.seen)
        ):
            raise Cut

    middle.before = middle.after = silence
    play_round(sites.join(*"abcd"), problem)
    sites.await_model(1)
    (summary,) = sites.job.history(discarded=True)
    assert (summary.counted, summary.participants["d"].outcome) == (["a", "b", "c"], "absent")
    assert_agrees(problem, sites.job)


@pytest.mark.parametrize("step", ["words", "seed"])
@pytest.mark.parametrize("change", ["a newcomer", "a weight"])
def test_a_change_of_members_in_the_middle_of_a_sum_does_not_spoil_it(masked, middle, step, change):
    sites, done = masked(through=middle, rounds=1).join(*"abc", examples=1), []

    def meddle(call):
        if call.step == step and call.member == "a" and not done:
            done.append(sites.job.enroll("d" if change == "a newcomer" else "b", examples=2))

    def run(client):
        for round in client.rounds():
            round.submit({"w": np.full(SIZE, 4.0 * (client.name == "b"))}, lr_sum=1)

    middle.before = meddle
    sites.each(run, "abc")
    assert_allclose(sites.job.weights()["w"], 4 / 3 if change == "a newcomer" else 2)


def test_a_damaged_upload_is_trained_again(tmp_path):
    problem = quadratics("abc")
    with Restartable(tmp_path, rounds=1, sites=list("abc")).start() as running:
        sound, damaged = set(blobs_in(running.state_dir)), []

        def damage(call):
            if call.step == "reveal" and not damaged:
                damaged.append(min(set(blobs_in(running.state_dir)) - sound))
                damaged[0].write_bytes(b"\1" * damaged[0].stat().st_size)

        running.middle.after = damage
        running.sites.train(problem)
        assert "was damaged in the store" in running.job.history(discarded=True)[0].discarded
        assert_agrees(problem, running.job)


@pytest.mark.slow
def test_a_job_restored_from_an_old_backup_ends_at_the_optimum(tmp_path, command):
    problem, backup = quadratics("abc"), tmp_path / "backup"
    with Restartable(tmp_path, rounds=110, sites=list("abc")).start() as running:
        play_round(running.sites.join(*"abc"), problem)
        running.sites.await_model(1)
        store = ("--state-dir", running.state_dir)

        def back_up(call):
            if call.step == "reveal" and call.member == "a" and not backup.exists():
                assert command("backup", backup, *store).status == 0
                assert "only its sites hold" in command("check", *store).out

        running.middle.after = back_up
        for model in (2, 3, 4):
            play_round(running.sites, problem)
            running.sites.await_model(model)
        running.state_dir = tmp_path / "restored"
        running.state_dir.mkdir()
        assert command("restore", backup, "--state-dir", running.state_dir).status == 0
        running.start().sites.join(*"abc").train(problem)
        assert len(restarts(running.job)) == 1
        assert_agrees(problem, running.job)
        assert_allclose(running.job.weights()["w"], optimum(problem), atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 7))]
)
def test_random_histories_agree_with_the_reference_and_finish(tmp_path, seed):
    chance, problem = random.Random(seed), quadratics("abcd", gives_variate="bd")
    options = {"fraction": chance.choice([0.75, 1]), "server_momentum": chance.choice([0, 0.3])}
    with Restartable(tmp_path, sites=list("abcd"), keep_models=50, **options).start() as running:
        sites = running.sites

        def join(name):
            sites.join(name, examples=problem[name].examples)

        def answer(name):
            with suppress(TimeoutError):
                problem[name].answer(sites[name].fetch_round(timeout=0))

        def fail(name):
            with suppress(TimeoutError):
                sites[name].fetch_round(timeout=0).fail("it did")

        def lose_folder(name):
            sites[name].__exit__(SystemExit, SystemExit(), None)
            shutil.rmtree(sites.folder / name, ignore_errors=True)
            join(name)

        def evict_and_return(name):
            running.job.evict(name)
            running.job.enroll(name, examples=problem[name].examples)
            join(name)

        def roll_back(_):
            running.job.rollback(chance.choice(running.job.status().kept_models))

        faults = [
            join,
            join,
            fail,
            lose_folder,
            evict_and_return,
            roll_back,
            lambda _: running.start(),
        ]
        for name in problem:
            join(name)
        for _ in range(12 if seed == 0 else 40):
            for name in chance.sample("abcd", chance.choice([2, 4, 4])):
                answer(name)
            threading.Event().wait(chance.expovariate(15))  # so that it strikes at any step
            if chance.random() < 0.4:
                chance.choice(faults)(chance.choice("abcd"))
        running.job.configure(rounds=running.job.status().model + 2)
        sites.train(problem)
        assert_agrees(problem, running.job)


@pytest.mark.slow
def test_a_short_soak_keeps_every_guarantee():
    short = ["--masked", "--jobs", "momentum", "--faults", "12", "--seconds", "150"]
    soak = subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", *short], cwd=ROOT, capture_output=True, text=True
    )
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert "checks of c: " in soak.stdout
