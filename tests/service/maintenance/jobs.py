"""Jobs to back up and check."""

import sqlite3
from contextlib import closing, contextmanager

import numpy as np

from fedscaffold import Client, Coordinator, Evaluation
from fedscaffold_service import LocalService

EXAMPLES = {"a": 1, "b": 2, "c": 3, "d": 4, "idle": 10}


def evaluate(address, job, model):
    for member, label in zip("abc", (0, 1, 1), strict=True):
        with Client(address, job=job, name=member) as client:
            result = Evaluation.from_scores([label], [0.25 + label / 2])
            client._calls.submit_evaluation(member, model, result)


def job_in_mid_round(coordinator, address, name, size=140_000, server_momentum=0.5, **options):
    """It names a blob of every kind. Round 3 is open, and waits for member "d" alone."""
    random = np.random.default_rng(0)
    weights = {
        "big": random.normal(size=size).astype(np.float32),
        "half": np.ones(5, np.float16),
        "zero": np.zeros(3),
        "count": np.array([7]),
        "mask": np.arange(4.0),
    }
    job = coordinator.create_job(
        name,
        weights,
        frozen=["mask"],
        initial_variates={"big": np.full(size, 0.5), "half": np.ones(5), "zero": np.ones(3)},
        manual=True,
        weighting="examples",
        config={"note": "é"},
        server_momentum=server_momentum,
        averaging=0.5,
        **options,
    )
    for member, examples in EXAMPLES.items():
        job.enroll(member, examples=examples)
    for model, members in enumerate(("abcd", "ab")):
        evaluate(address, name, model)
        job.open_round(list(members))
        for member in members:
            train(address, name, member)
        job.close_round()
    job.record_metrics(1, {"auc": 0.75})
    evaluate(address, name, 2)
    job.open_round(list("abcd"))
    for member in "abc":
        train(address, name, member)
    return job


def train(address, job, member):
    """One round, in which "a" sends lr_sum, "b" a variate, and "c" compresses."""
    compression = "int8" if member == "c" else None
    with Client(address, job=job, name=member, compression=compression) as client:
        result = Evaluation(loss=EXAMPLES[member], examples=1)
        round = next(client.rounds(evaluate=lambda weights: result))
        gradient = {n: np.full_like(c, EXAMPLES[member]) for n, c in round.correction.items()}
        for name, correction in round.correction.items():
            round.weights[name] -= 0.125 * (gradient[name] + correction)
        form = {"variate": gradient} if member == "b" else {"lr_sum": 0.125}
        assert round.submit(round.weights, **form).status == "accepted"


@contextmanager
def serving(state_dir):
    with LocalService(state_dir) as service, Coordinator(service.address) as coordinator:
        yield service.address, coordinator


def tensors_of(job):
    """Every kept model and variate, as bytes."""
    status = job.status()
    found = {("model", number): job.weights(number) for number in status.kept_models}
    found |= {"average": job.weights("average")} if status.options.averaging else {}
    enrolled = [name for name, member in status.members.items() if member.state == "enrolled"]
    found |= {("variate", name): job.variates(name) for name in [None, *enrolled]}
    return {key: {n: a.tobytes() for n, a in tensors.items()} for key, tensors in found.items()}


def sql(state_dir, statement, *parameters):
    with closing(sqlite3.connect(state_dir / "state.sqlite")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def flip_a_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
