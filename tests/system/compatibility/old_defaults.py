"""Jobs that rely on the defaults of store format 2, as they were stored and as they then went on.

The files in `format-2` were written by commit 3e7d239, running record_old_defaults.py. They cannot
be written again by later code, so change nothing here that alters what the sites send.
"""

import hashlib
import json
import tarfile
import time
from pathlib import Path

import numpy as np

from fedscaffold import Client, Coordinator, Evaluation

RECORDED = Path(__file__).with_name("format-2")
ROWS = {"a": 10, "b": 30, "c": 200, "d": 7, "e": 50}
RATE = 0.3


def unpack(name, folder):
    with tarfile.open(RECORDED / name) as tar:
        tar.extractall(folder, filter="data")
    return folder


class Sites:
    """Takes one job's sites through their turns. Each descends a quadratic of its own."""

    def __init__(self, address, job, *, says_rows=False):
        self.address, self.job, self.says_rows = address, job, says_rows

    def client(self, name):
        examples = ROWS[name] if self.says_rows else None
        return Client(self.address, job=self.job.name, name=name, examples=examples)

    def join(self, names):
        for name in names:
            self.client(name).close()

    def give_sums(self, names):
        for name in names:
            with self.client(name) as client:
                client.submit_sums({"rows": ROWS[name]}, examples=ROWS[name])

    def train(self, names):
        for name in names:
            target = ROWS[name] / np.array([3.0, -7.0, 11.0])

            def evaluate(weights, name=name):
                return Evaluation(loss=abs(float(weights["w"][0]) - 10), examples=ROWS[name])

            with self.client(name) as client:
                round = next(client.rounds(evaluate=evaluate))
                w = round.weights["w"]
                for _ in range(2):
                    w = w - RATE * (ord(name) / 100 * (w - target) + round.correction["w"])
                trained = {"w": w.astype(np.float32)}
                receipt = round.submit(trained, lr_sum=2 * RATE, examples=ROWS[name])
                assert receipt.status == "accepted"

    def until(self, holds):
        deadline = time.monotonic() + 30
        while not holds(status := self.job.status()):
            assert time.monotonic() < deadline, f"job {self.job.name!r} is stuck: {status.detail}"
            time.sleep(0.005)
        return status

    def open_round(self):
        return self.until(lambda status: status.round is not None)

    def run(self, rounds, *, silent=""):
        for _ in range(rounds):
            opened = self.open_round()
            self.train(name for name in opened.waiting_for if name not in silent)
            self.until(lambda status, opened=opened: status.round != opened.round)

    def start_a_round(self):
        self.train(self.open_round().waiting_for[:1])


def begin(address):
    """Creates the jobs, and leaves most of them with one update in an open round."""
    with Coordinator(address) as coordinator:

        def create(name, members, *, says_rows=False, **options):
            job = coordinator.create_job(name, {"w": np.ones(3, np.float32)}, **options)
            sites = Sites(address, job, says_rows=says_rows)
            sites.join(members)
            return sites

        absent = create("absent", "abc", min_clients=3, retire_after_rounds=3)
        absent.run(1)
        absent.job.configure(presence_timeout=0.05)
        absent.until(lambda status: status.present == 0)
        absent.job.configure(presence_timeout=60)
        absent.join("ab")
        absent.run(1, silent="c")
        absent.start_a_round()

        waiting = create("waiting", "a")
        for name in "abc":
            waiting.job.issue_token(name)

        awaiting_sums = create("awaiting sums", "", sums={"rows": ()})
        awaiting_sums.job.issue_token("d")
        awaiting_sums.give_sums("ab")
        with_sums = create("sums", "", sums={"rows": ()})
        with_sums.give_sums("abc")

        late = create("timeout", "abc", min_clients=3)
        late.run(1)
        late.job.configure(round_timeout=0.05)
        late.run(1, silent="c")
        late.start_a_round()

        undone = create("rolled back", "ab", warm_start=True)
        undone.run(3)
        undone.start_a_round()
        undone.job.rollback(1)

        for sites in (
            create("default", "abc"),
            create("unequal", "abc", says_rows=True),
            create("by examples", "abc", says_rows=True, weighting="examples"),
            create("sampled", "abcde", min_clients=5, fraction=0.5, round_timeout=3600),
            create("best", "ab", keep_best=("loss", "min"), keep_models=1),
            with_sums,
            undone,
        ):
            sites.run(2)
            sites.start_a_round()

        finished = create("finished", "ab", rounds=2)
        finished.run(2)
        for name in "ab":
            with finished.client(name) as client:
                assert list(client.rounds(evaluate=lambda _: Evaluation(loss=1, examples=5))) == []
        finished.job.wait(30)


def go_on(address):
    """Takes each stored job through three more rounds, and returns what came of each."""
    with Coordinator(address) as coordinator:
        jobs = {
            job.name: Sites(address, job, says_rows=job.name in ("unequal", "by examples"))
            for job in coordinator.jobs()
        }
        for sites in jobs.values():  # or a slow machine would make the last jobs' sites absent
            sites.job.configure(presence_timeout=3600)
        jobs["waiting"].join("b")
        jobs["awaiting sums"].give_sums("c")
        jobs["sums"].give_sums("d")
        jobs["finished"].job.configure(rounds=9)
        jobs["finished"].join("ab")
        for name, sites in jobs.items():
            sites.run(3, silent="c" if name in ("absent", "timeout") else "")
        return {name: _outcome(sites) for name, sites in jobs.items()}


def assert_goes_on_as_recorded(address):
    _assert_rounds_are_counted(address)
    assert go_on(address) == json.loads((RECORDED / "outcome.json").read_text())


def _assert_rounds_are_counted(address):
    """A warm start, a discard and a rollback count for nobody."""
    with Coordinator(address) as coordinator:
        for job, expected in {
            "default": {"a": 2, "b": 2, "c": 1},
            "timeout": {"a": 2, "b": 2, "c": 1},
            "sampled": {"a": 1, "b": 1, "c": 1, "d": 1, "e": 0},
            "rolled back": {"a": 4, "b": 4},
        }.items():
            members = coordinator.job(job).status().members
            assert {name: member.counted_rounds for name, member in members.items()} == expected


def _outcome(sites):
    job, status = sites.job, sites.open_round()
    enrolled = [name for name, member in status.members.items() if member.state == "enrolled"]
    variates = [job.variates(name)["w"].tobytes() for name in (None, *sorted(enrolled))]
    return {
        "models": {str(number): job.weights(number)["w"].tolist() for number in status.kept_models},
        "variates": hashlib.sha256(b"".join(variates)).hexdigest(),
        "members": {name: member.state for name, member in status.members.items()},
        "counted": ["".join(each.counted) for each in job.history()],
        "asks next": "".join(status.waiting_for),
        "best": status.best_model,
    }
