"""Keeps the reference in step with a real job, and compares the two.

When a round opens or ends, and who is retired, are the service's to decide: they are checked
against the job's options. Which updates count, and every number, are the reference's.
"""

import numpy as np

from tests.support.waiting import eventually


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


class Observer:
    def __init__(self, reference, options, clock):
        self.reference, self.options, self.clock = reference, options, clock
        self.heard_at = {}
        self.attempts_seen = 0
        self.has_started = False

    def follow(self, job):
        """Waits for the job to come to rest, and returns its status."""

        def at_rest():
            status = job.status()
            return not status.detail.startswith(("closing", "recomputing")) and status

        status, reference = eventually(at_rest), self.reference
        key = None if status.round is None else (status.round, status.attempt)
        if reference.round is not None and reference.round.key != key:
            (summary,) = job.history(discarded=True)[self.attempts_seen :]
            self._end_round(summary)
            self._retire(status)
        if reference.round is None and key is not None:
            self._check_start()
            reference.open_round(key)
        return status

    def rolled_back(self, job, model, copy):
        reference = self.reference
        was_open = reference.round is not None
        assert copy == reference.model + 1
        reference.roll_back(model)
        news = job.history(discarded=True)[self.attempts_seen :]
        expected = [(True, None)] * was_open + [(False, model)]
        assert [(bool(each.discarded), each.rolled_back_to) for each in news] == expected
        self.attempts_seen += len(news)

    def compare(self, job, status):
        reference, weights = self.reference, job.weights()
        assert status.model == reference.model
        assert_close(weights["w"], reference.x)
        if self.options["corrected"]:  # it gets the same updates as "w", and has no variate
            assert_close(weights["twin"], reference.x)
        if self.options["averaging"]:
            assert_close(job.weights("average")["w"], reference.average)
        assert weights["counter"] == reference.counter
        assert {n: (m.state, m.counted_rounds) for n, m in status.members.items()} == {
            n: (m.standing, m.counted_rounds) for n, m in reference.members.items()
        }
        assert status.submitted == (len(reference.round.updates) if reference.round else 0)
        c = reference.round.c if reference.round else reference.mean_variate()
        assert_close(job.variates()["w"], c)
        for name, member in reference.enrolled().items():
            assert_close(job.variates(name)["w"], member.variate)
            self._check_presence(name, status.members[name].present)
            if self.options["weighting"] != "uniform":
                assert status.members[name].examples == member.examples

    def _check_start(self):
        if not (self.has_started or self.options["manual"]):
            members = self.reference.members.values()
            assert not any(member.standing == "invited" for member in members)
            assert len(self.reference.enrolled()) >= 2
        self.has_started = True

    def _end_round(self, summary):
        reference = self.reference
        self.attempts_seen += 1
        if summary.discarded is not None:
            assert summary.counted == []
            assert self.options["manual"] or not self.options["accept_failures"]
            reference.round = None
            return
        assert reference.round.key == (summary.number, summary.attempt)
        assert summary.counted == sorted(reference.round.updates)
        assert len(summary.counted) >= reference.quorum()
        reference.close_round()

    def _retire(self, status):
        for name, member in self.reference.enrolled().items():
            if status.members[name].state == "retired":
                assert member.uncounted_rounds >= self.options["retire_after_rounds"]
                self.reference.depart(name, "retired")

    def _check_presence(self, name, present):
        silence = self.clock() - self.heard_at.get(name, -np.inf)
        timeout = self.options["presence_timeout"]
        if silence < timeout:
            assert present, f"{name} went absent early"
        if silence > 1.3 * timeout:
            assert not present, f"{name} is still present"
