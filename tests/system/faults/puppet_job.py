"""One small job whose tensors span several blocks and chunks, with a member for each form."""

import hashlib
from contextlib import ExitStack

import numpy as np

from fedscaffold import Coordinator
from tests.support.puppet import Puppet, open_channel
from tests.support.waiting import eventually

FORMS = {"a": "variate", "b": "variate_delta", "c": "lr_sum"}
SIZE = 140_000
# The model, the total of the variates, and three variates.
BLOBS_BETWEEN_ROUNDS = 5


class PuppetJob:
    """Its sites' updates depend only on what they fetch, so every run gives the same bits."""

    def __init__(self, address, *, create=None, name="job", members=FORMS):
        """`create` holds the options of a new job. Without it, the job exists."""
        self._stack = ExitStack()
        coordinator = self._stack.enter_context(Coordinator(address, retry_timeout=0))
        channel = self._stack.enter_context(open_channel(address))
        if create is not None:
            weights = {"w": np.linspace(1, 2, SIZE), "mean": np.zeros(3, np.float32)}
            options = {"sites": list(FORMS), "keep_models": 1} | create
            coordinator.create_job(name, weights, buffers=["mean"], **options)
        self.job = coordinator.job(name)
        self.sites = {member: Puppet(channel, name, member).enroll() for member in members}

    def prepare(self, name):
        """Fetches the member's round, and gives the messages of its update."""
        site = self.sites[name]
        fetched = site.fetch(wait=30)
        assert fetched.task == "train", self.job.status().detail
        x, target = fetched.weights["w"], ord(name) / 50
        gradient = np.sin(x - target)
        weights = {"w": x - 0.3 * (gradient + fetched.correction["w"]), "mean": x[:3] + target}
        form = {FORMS[name]: 0.3 if FORMS[name] == "lr_sum" else {"w": gradient}}
        return site.upload(fetched.ticket, weights, **form)

    def train(self, names="abc"):
        for name in names:
            assert self.sites[name].send(self.prepare(name)) == "accepted"

    def wait_for_model(self, number):
        eventually(lambda: self._status_unless_failed().model == number)

    def finish_round_two(self, mid_round):
        """Sends whatever is missing, and checks that no bit differs from an undisturbed run."""
        for name, upload in mid_round.uploads.items():
            assert self.sites[name].send(upload) in ("accepted", "duplicate")
        self.wait_for_model(2)
        assert self.digest() == mid_round.digest

    def digest(self, members=FORMS):
        """Of the model, of c and of the members' variates."""
        tensors = [self.job.weights(), *map(self.job.variates, [None, *members])]
        arrays = (array for each in tensors for array in each.values())
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    def digest_after_round_three(self):
        """Of the average too. Only a further round shows the server optimizer's state."""
        self.train()
        self.wait_for_model(3)
        return self.digest(), hashlib.sha256(self.job.weights("average")["w"]).hexdigest()

    def assert_invariant(self, members="abc"):
        mean = np.mean([self.job.variates(name)["w"] for name in members], axis=0)
        np.testing.assert_allclose(self.job.variates()["w"], mean, rtol=0, atol=1e-14)

    def _status_unless_failed(self):
        status = self.job.status()
        assert status.state != "failed", status.detail
        return status

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()
