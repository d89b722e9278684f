"""Plain loops for a site of two processes. ranks.py runs them."""

import os
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fedscaffold.torch
from fedscaffold import Evaluation
from tests.sdk.torch.ranks import CLIP, STEPS, Line, X, Y, main, rank, sgd


def plain(client, wrap=DistributedDataParallel):
    line = Line()
    model, optimizer = wrap(line), sgd(line)
    x, y = X[rank() :: 2], Y[rank() :: 2]

    def evaluate(weights):
        fedscaffold.torch.load(model, weights)
        with torch.no_grad():
            loss = line.eval()(x, y)["loss"]
        dist.all_reduce(loss)
        return Evaluation(loss=loss.item() / 2, examples=len(X))

    for round in fedscaffold.torch.rounds(client, evaluate=evaluate):
        with fedscaffold.torch.train(round, model, optimizer, max_grad_norm=CLIP, state_dir="s"):
            model.train()
            for _ in range(STEPS):
                optimizer.zero_grad()
                model(x, y)["loss"].backward()
                optimizer.step()
    return line


class NormedLine(Line):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3, affine=False, dtype=torch.float64)

    def forward(self, x, labels):
        self.norm(x)
        return super().forward(x, labels)


def normed(client):
    """Ends with the running mean. Its loss is least for the mean of its own rows."""
    line = NormedLine()
    model, optimizer = DistributedDataParallel(line), sgd(line)

    def evaluate(weights):
        fedscaffold.torch.load(model, weights, state_dir="normed")
        loss = line.norm.running_mean.dist(X.mean(0))
        dist.all_reduce(loss)
        return Evaluation(loss=loss.item() / 2, examples=len(X))

    for round in fedscaffold.torch.rounds(client, evaluate=evaluate):
        with fedscaffold.torch.train(round, model, optimizer, state_dir="normed"):
            model(X, Y)["loss"].backward()
            optimizer.step()
    return SimpleNamespace(w=line.norm.running_mean)


def dying(process, site, client):
    os.environ["DYING_RANK"] = process
    os.makedirs(process, exist_ok=True)
    os.chdir(process)
    return site(client)


def skipping(client):
    model = DistributedDataParallel(Line())
    for round in fedscaffold.torch.rounds(client):
        if not rank():
            with fedscaffold.torch.train(round, model, sgd(model)):
                pass


if __name__ == "__main__":
    main(
        {
            "plain": plain,
            "normed": normed,
            "0 dies": partial(dying, "0", plain),
            "1 dies": partial(dying, "1", plain),
            "unwrapped": partial(plain, wrap=lambda model: model),
            "skipping": skipping,
        }
    )
