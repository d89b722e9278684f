"""A site of two processes that fits a line beside one other site, and what it should come to."""

import os
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import psutil
import torch
import torch.distributed as dist

from fedscaffold import Client
from tests.support.federation import giving
from tests.support.repository import ROOT

X = torch.arange(24, dtype=torch.float64).view(8, 3).square().sin()
Y = 3 * X[:, :1] - X[:, 1:2] + X[:, 2:].square()
ROUNDS, STEPS, LR, MOMENTUM, CLIP, OTHER_VARIATE = 3, 2, 0.1, 0.5, 2.0, 1.0


class Line(torch.nn.Module):
    """Each process starts elsewhere, so that it matters whether it gets the job's weights."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((3, 1), float(rank()), dtype=torch.float64))
        self.steps = 0

    def forward(self, x, labels):
        self.steps += self.training
        if self.steps > STEPS and os.environ.get("DYING_RANK") == str(rank()):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": (x @ self.w - labels).square().mean()}


def rank():
    return int(os.environ.get("RANK", 0))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)


def models_by_hand():
    """One process on all the rows. The other site never moves, and always gives one variate."""
    x = velocity = own = other = torch.zeros(3, 1, dtype=torch.float64)
    models = [x]
    for _ in range(ROUNDS):
        y, gradients = x, []
        for _ in range(STEPS):
            gradients.append(2 * X.T @ (X @ y - Y) / len(X))
            corrected = gradients[-1] + (own + other) / 2 - own
            velocity = MOMENTUM * velocity + corrected * min(1, CLIP / (corrected.norm() + 1e-6))
            y = y - LR * velocity
        x, own, other = (x + y) / 2, sum(gradients) / STEPS, OTHER_VARIATE
        models.append(x)
    return models


def assert_as_by_hand(job, directory):
    models = models_by_hand()
    (w,) = job.weights().values()
    torch.testing.assert_close(torch.from_numpy(w), models[-1], rtol=0, atol=1e-9)
    for process in range(2):
        ours = torch.load(directory / f"{job.name}-{process}.pt")
        torch.testing.assert_close(ours, models[-1], rtol=0, atol=1e-9)
    losses = [(X @ model - Y).square().mean().item() for model in models]
    evaluations = [each.members["a"] for each in job.evaluations()]
    torch.testing.assert_close([each.loss for each in evaluations], losses, rtol=1e-6, atol=0)
    assert {each.examples for each in evaluations} == {len(X)}


@contextmanager
def beside_another_site(federate, model, rounds=ROUNDS):
    """The other site answers `rounds` rounds."""
    sites = federate(model, manual=False, rounds=ROUNDS, sites=["a", "b"], weighting="uniform")
    other = sites["b"]

    def answer():
        for _ in range(rounds):
            giving("variate", OTHER_VARIATE)(other.fetch_round(timeout=170))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(answer)
        try:
            yield sites.job
        finally:
            sites.die("b")


def launch(module, directory, address, jobs, *, torchrun=False, **environment):
    """Runs `module`, whose `main` takes `jobs`: the name of a job for each of its sites."""
    command = ["-m", module, directory, address, *(f"{s}={job.name}" for s, job in jobs.items())]
    if torchrun:  # Its processes meet in files, since a TCPStore listens on every interface.
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        meeting += [f"--rdzv-endpoint={directory / 'agent'}"]
        command = ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *command]
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with psutil.Popen(
        [sys.executable, *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=400)
        finally:
            if process.poll() is None:
                for each in [*process.children(recursive=True), process]:
                    each.kill()
    assert process.returncode == 0, output
    return output


def main(sites):
    """Without torchrun, it forks each site's processes, and nothing ends one if the other dies."""
    directory, address, *jobs = sys.argv[1:]
    chosen = [(sites[site], job) for site, job in (each.split("=") for each in jobs)]
    if "RANK" in os.environ:
        return _as_rank(directory, address, chosen)
    for site, job in chosen:
        children = []
        for process in "01":
            children.append(os.fork())
            if not children[-1]:
                os.environ.update(RANK=process, LOCAL_RANK=process)
                os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
                os.environ.update(TORCHELASTIC_RUN_ID=job)
                try:
                    _as_rank(directory, address, [(site, job)])
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(f"{job} ended with {codes}", flush=True)


def _as_rank(directory, address, sites):
    os.chdir(directory)
    dist.init_process_group("gloo", f"file://{directory}/{sites[0][1]}", rank=rank(), world_size=2)
    for site, job in sites:
        with nullcontext() if rank() else Client(address, job=job, name="a") as client:
            torch.save(site(client).w.detach(), f"{job}-{rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
