"""The CPU time of each command and call, at a usual size and at ten times it.

Run `python -m benchmarks.growth [CASE...]`. The service, the sites and the commands share this
process, so a time includes them all, and leaves out Python's start and its imports.
"""

import asyncio
import gc
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, chdir, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import typer
from safetensors.numpy import save_file

from fedscaffold import Client, Coordinator, Evaluation, Moments
from fedscaffold._contract.address import Address
from fedscaffold_service.cli import app
from fedscaffold_service.cli.exits import run
from fedscaffold_service.local import service_loop
from fedscaffold_service.rpc.server import running_service
from fedscaffold_service.settings import Protection, Settings


@dataclass(frozen=True)
class Size:
    jobs: int = 0  # beside the one that trains
    sites: int = 3
    members: int = 0  # who never train
    rounds: int = 2
    metrics: int = 1  # in each update and evaluation
    scores: int = 0  # in each evaluation, for the pooled AUC
    tensors: int = 2
    kilobytes: int = 100
    sums: int = 10  # values
    columns: int = 1  # of `Moments`
    masked: bool = False


# The dimension that each case makes ten times larger, and its usual size.
CASES = {
    "jobs": ("jobs", Size(jobs=20)),
    "sites": ("sites", Size(sites=10)),
    "members": ("members", Size(members=100)),
    "rounds": ("rounds", Size(rounds=15)),
    "evaluations": ("rounds", Size(rounds=4, scores=100)),
    "metrics": ("metrics", Size(metrics=20, rounds=5)),
    "scores": ("scores", Size(scores=100_000)),
    "tensors": ("tensors", Size(tensors=400)),
    "kilobytes": ("kilobytes", Size(kilobytes=2000)),
    "sums": ("sums", Size(sums=400_000)),
    "columns": ("columns", Size(columns=500)),
    "masked-sites": ("sites", Size(sites=5, masked=True)),
    "masked-tensors": ("tensors", Size(tensors=400, masked=True)),
    "masked-kilobytes": ("kilobytes", Size(kilobytes=2000, masked=True)),
    "masked-sums": ("sums", Size(sums=100_000, masked=True)),
}
COMMANDS = (
    *("health", "job list", "job status j", "job watch j", "job history j", "member list j"),
    *("job history j --members --csv", "job history j --json", "job export j out.safetensors"),
    *("job plot j plot.png", "job report j report.html", "site list", "site invite new"),
    *("site add j new", "site revoke new", "member invite j guest", "token issue j guest"),
    *("token revoke j guest", "backup backup --state-dir state", "check --state-dir state"),
    *("restore backup --state-dir restored", "job fork j fork", "job rollback j {model}"),
    *("job configure j --rounds 9999", "member evict j site0", "job finish j"),
    "job delete j --yes",
)
PARSER: Any = typer.main.get_command(app)  # built once, as part of the start
Steps = Iterator[tuple[str, Callable[[], object]]]


@contextmanager
def service(token: str) -> Iterator[str]:
    """It has tokens, as a service for hospitals does."""
    protection, stack = Protection(admin_token=token), AsyncExitStack()
    listen, state_dir = Address("127.0.0.1", 0), Path("state").absolute()
    running = running_service(Settings(listen=listen, state_dir=state_dir, protection=protection))
    started = asyncio.run_coroutine_threadsafe(stack.enter_async_context(running), service_loop())
    try:
        yield str(started.result().address)
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), service_loop()).result()


def command(line: str) -> None:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        assert run(PARSER, line.split()) == 0, line


def steps(size: Size, address: str, coordinator: Coordinator) -> Steps:
    """A job's life. The caller runs each step before it asks for the next."""
    random = np.random.default_rng(0)
    names, tokens, clients = [f"site{n}" for n in range(size.sites)], {}, []
    members = [f"member{n}" for n in range(size.members)]
    width = size.kilobytes * 250 // size.tensors
    weights = {f"layer{n}.weight": random.random(width, np.float32) for n in range(size.tensors)}
    save_file(weights, "model.safetensors")
    table, values = random.normal(size=(100, size.columns)), random.normal(size=size.sums)
    labels, scores = random.integers(2, size=size.scores), random.random(size.scores)
    metrics = {f"m{n}": random.random() for n in range(size.metrics)}

    def at_each_site(work: Callable[[Any], object], sites: list[Any] = clients) -> None:
        with ThreadPoolExecutor(size.sites) as pool:
            list(pool.map(work, sites))

    def join(name: str) -> None:
        folder = Path(name).absolute()
        clients.append(Client(address, job="j", name=name, token=tokens[name], state_dir=folder))

    def give_sums(client: Client) -> None:
        client.submit_sums({"values": values, **Moments.sums(table)}, examples=len(table))
        Moments.from_totals(client.totals())

    def train(client: Client) -> None:
        def evaluate(_: object) -> Evaluation:
            if size.scores:
                return Evaluation.from_scores(labels, scores)
            return Evaluation(loss=1, examples=100, metrics=metrics, sums={"rows": 100})

        for round in client.rounds(evaluate=evaluate):
            for name, tensor in round.weights.items():
                tensor -= 0.01 * (tensor + round.correction.get(name, 0))
            round.submit(round.weights, lr_sum=0.01, metrics=metrics)

    yield "issue_token", lambda: tokens.update({n: coordinator.issue_token(n) for n in names})
    others = (coordinator.create_job(f"j{n}", weights, sites=names) for n in range(size.jobs))
    yield "create the other jobs", lambda: list(others)
    yield "job create", lambda: command("job create file model.safetensors")
    shapes = {"values": values.shape, **Moments.shapes(size.columns)}
    options = {"rounds": size.rounds, "sums": shapes, "secure_aggregation": size.masked}
    yield "create_job", lambda: coordinator.create_job("j", weights, sites=names, **options)
    job = coordinator.job("j")
    yield "Client", lambda: at_each_site(join, names)
    yield "submit_sums and totals", lambda: at_each_site(give_sums)
    yield "all rounds, with evaluations", lambda: at_each_site(train)
    yield "Client.weights", clients[0].weights
    yield "Client.close", lambda: at_each_site(Client.close)
    yield "enroll the members", lambda: [job.enroll(name, examples=100) for name in members]
    for call in "wait", "status", "history", "evaluations", "weights", "variates", "site_summaries":
        yield f"Job.{call}", getattr(job, call)
    yield "Job.totals", lambda: (job.totals(), job.totals(size.rounds))
    yield "Job.record_metrics", lambda: job.record_metrics(size.rounds, metrics)
    yield "Coordinator.jobs", coordinator.jobs
    Path("restored").mkdir()
    for line in COMMANDS:
        yield line, lambda line=line: command(line.format(model=size.rounds - 1))


def measure(size: Size) -> dict[str, float]:
    seconds, token = {}, secrets.token_hex(32)
    with TemporaryDirectory() as folder, chdir(folder), service(token) as address:
        os.environ.update(FEDSCAFFOLD_ADDRESS=address, FEDSCAFFOLD_TOKEN=token)
        with Coordinator(address, token=token) as coordinator:
            for name, step in steps(size, address, coordinator):
                gc.collect()  # so that no step pays for the garbage of another
                started = time.process_time()
                step()
                seconds[name] = time.process_time() - started
    return seconds


def main(cases: list[str]) -> None:
    if unknown := set(cases) - set(CASES):
        sys.exit(f"there is no case {unknown.pop()}; the cases are {', '.join(CASES)}")
    for name in [name for name in os.environ if name.startswith("FEDSCAFFOLD_")]:
        del os.environ[name]  # they would point the commands at the user's own store
    measure(Size(masked=True))  # the imports
    gc.freeze()  # or each collection would go through them
    print("A step is left out if it takes under 20 ms, or grows less than twofold.\n")
    print("| case | step | usual, ms | tenfold, ms | ratio |\n|---|---|--:|--:|--:|")
    for case in cases or CASES:
        dimension, size = CASES[case]
        count = getattr(size, dimension)
        usual, tenfold = measure(size), measure(replace(size, **{dimension: 10 * count}))
        for step, seconds in tenfold.items():
            if seconds >= max(0.02, 2 * usual[step]):
                before = usual[step]
                cells = f"{1e3 * before:.0f} | {1e3 * seconds:.0f} | {seconds / before:.1f}"
                print(f"| {case}, from {count:,} | {step} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
