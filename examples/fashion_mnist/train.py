"""Five sites with two labels each train one CNN by the recipe of docs/tuning.md.

They stop early, and refit the last layer of the best model.
"""

import argparse
import math
import multiprocessing
from pathlib import Path

import task
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.torch
from fedscaffold import Client, Coordinator, Evaluation
from fedscaffold_service import LocalService


def train_site(address: str, site: int, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    data = task.share(task.read(args.data, "train"), site, args.sites)
    held_out = torch.arange(len(data)) % 10 == 0
    validation = TensorDataset(*data[held_out])
    loader = DataLoader(TensorDataset(*data[~held_out]), batch_size=128, shuffle=True)
    model = task.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.2)

    def evaluate(weights: dict) -> Evaluation:
        fedscaffold.torch.load(model, weights)
        loss, accuracy = task.loss_and_accuracy(model, validation)
        return Evaluation(loss=loss, examples=len(validation), metrics={"accuracy": accuracy})

    with Client(
        address, job="fashion", name=f"site-{site}", examples=len(loader.dataset)
    ) as client:
        for round in client.rounds(evaluate=evaluate):
            decay = (1 + math.cos(math.pi * (round.number - 1) / round.total)) / 2
            optimizer.param_groups[0]["lr"] = 0.003 * decay
            with fedscaffold.torch.train(round, model, optimizer):
                for images, labels in loader:
                    optimizer.zero_grad()
                    criterion(model(images), labels).backward()
                    optimizer.step()


def refit_site(address: str, site: int, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    data = task.share(task.read(args.data, "train"), site, args.sites)
    with Client(address, job="fashion-refit", name=f"site-{site}") as client:
        fedscaffold.torch.refit(client, task.network(), DataLoader(data, batch_size=500))


def start_sites(function, address: str, args: argparse.Namespace) -> list:
    spawn = multiprocessing.get_context("spawn")
    sites = [
        spawn.Process(target=function, args=(address, site, args), daemon=True)
        for site in range(args.sites)
    ]
    for process in sites:
        process.start()
    return sites


def coordinate(address: str, args: argparse.Namespace) -> None:
    model, names = task.network(), [f"site-{site}" for site in range(args.sites)]
    with Coordinator(address) as coordinator:
        job = fedscaffold.torch.create_job(
            coordinator,
            "fashion",
            model,
            rounds=args.rounds,
            sites=names,
            server_momentum=0.7,
            keep_best=("accuracy", "max"),  # in place of the average, since the job may stop early
        )
        sites = start_sites(train_site, address, args)
        for summary in job.watch():
            # A round's sites evaluate the model that they start from.
            evaluated = summary.number - 1
            accuracy = {e.model: e.metrics["accuracy"] for e in job.evaluations()}[evaluated]
            print(f"model {evaluated}: validation accuracy {accuracy:.1%}")
            if evaluated - job.status().best_model >= args.patience:
                print(f"no better model in {args.patience} rounds, so stopping early")
                job.finish()
                break
        for process in sites:
            process.join()
        fedscaffold.torch.load(model, job.weights("best"))
        test = task.read(args.data, "t10k")
        print(
            f"model {job.status().best_model} scores {task.loss_and_accuracy(model, test)[1]:.1%}"
        )

        job = fedscaffold.torch.create_refit_job(
            coordinator,
            "fashion-refit",
            model,
            sites=names,
            min_sum_sites=min(args.sites, 3),
        )
        for process in start_sites(refit_site, address, args):
            process.join()
        fedscaffold.torch.load(model, job.weights())
        torch.save(model.state_dict(), args.output)
        _, accuracy = task.loss_and_accuracy(model, test)
        print(f"saved the refitted model to {args.output}: test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=task.DEBIAN_DIRECTORY)
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--patience", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("fashion-best.pt"))
    args = parser.parse_args()
    task.read(args.data, "t10k")  # stops here if the data is missing
    with LocalService() as service:
        coordinate(service.address, args)
