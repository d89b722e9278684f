"""Five sites with two labels each train one CNN, stop early, and export the best model."""

import argparse
import multiprocessing
from pathlib import Path

import task
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.torch
from fedscaffold import Client, Coordinator, Evaluation
from fedscaffold_service import LocalService


def run_site(address: str, site: int, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    data = task.share(task.read(args.data, "train"), site, args.sites)
    held_out = torch.arange(len(data)) % 10 == 0
    validation = TensorDataset(*data[held_out])
    loader = DataLoader(TensorDataset(*data[~held_out]), batch_size=128, shuffle=True)
    model = task.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)

    def evaluate(weights: dict) -> Evaluation:
        fedscaffold.torch.load(model, weights)
        loss, accuracy = task.loss_and_accuracy(model, validation)
        return Evaluation(loss=loss, examples=len(validation), metrics={"accuracy": accuracy})

    with Client(address, job="fashion", name=f"site-{site}") as client:
        for round in client.rounds(evaluate=evaluate):
            with fedscaffold.torch.train(round, model, optimizer):
                for images, labels in loader:
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(images), labels).backward()
                    optimizer.step()


def coordinate(address: str, args: argparse.Namespace) -> None:
    model = task.network()
    with Coordinator(address) as coordinator:
        job = fedscaffold.torch.create_job(
            coordinator,
            "fashion",
            model,
            rounds=args.rounds,
            min_clients=args.sites,
            keep_best=("accuracy", "max"),
        )
        spawn = multiprocessing.get_context("spawn")
        sites = [
            spawn.Process(target=run_site, args=(address, site, args), daemon=True)
            for site in range(args.sites)
        ]
        for process in sites:
            process.start()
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
        torch.save(model.state_dict(), args.output)
        _, accuracy = task.loss_and_accuracy(model, task.read(args.data, "t10k"))
        print(
            f"saved model {job.status().best_model} to {args.output}: test accuracy {accuracy:.1%}"
        )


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
