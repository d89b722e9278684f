"""Five sites with two labels each train one CNN with DP-SGD, and export the best model."""

import argparse
import multiprocessing
import time
import warnings
from pathlib import Path

import task
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.opacus
import fedscaffold.torch
from fedscaffold import Client, Coordinator
from fedscaffold_service import LocalService


def run_site(address: str, site: int, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's hook on the first layer
    data = task.share(task.read(args.data, "train"), site, args.sites)
    model, engine = task.network(), PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9),
        data_loader=DataLoader(data, batch_size=500),
        noise_multiplier=1.5,
        max_grad_norm=1.0,
    )
    ledger = args.ledgers / f"site-{site}.json"
    budget = fedscaffold.opacus.Budget(engine, epsilon=args.epsilon, delta=1e-5, ledger=ledger)

    with Client(address, job="fashion", name=f"site-{site}") as client:
        for round in client.rounds():
            with fedscaffold.torch.train(round, model, optimizer, privacy=budget):
                for images, labels in loader:
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(images), labels).backward()
                    optimizer.step()


def coordinate(address: str, args: argparse.Namespace) -> None:
    model, public = task.network(), task.read(args.data, "t10k")
    validation, test = (TensorDataset(*public[half::2]) for half in (0, 1))
    with Coordinator(address) as coordinator:
        job = fedscaffold.torch.create_job(
            coordinator,
            "fashion",
            model,
            rounds=args.rounds,
            sites=[f"site-{site}" for site in range(args.sites)],
            keep_models=args.rounds + 1,
            keep_best=("accuracy", "max"),
        )
        spawn = multiprocessing.get_context("spawn")
        sites = [
            spawn.Process(target=run_site, args=(address, site, args), daemon=True)
            for site in range(args.sites)
        ]
        for process in sites:
            process.start()
        latest = 0
        # A site whose budget is spent leaves, and its process ends. Then no round can follow.
        while any(process.is_alive() for process in sites) or latest < job.status().model:
            for summary in job.history()[latest:]:
                latest = summary.number
                fedscaffold.torch.load(model, job.weights(latest))
                _, accuracy = task.loss_and_accuracy(model, validation)
                job.record_metrics(latest, {"accuracy": accuracy})
                spent = max(summary.participants[name].privacy.epsilon for name in summary.counted)
                print(f"model {latest}: validation accuracy {accuracy:.1%}, epsilon {spent:.2f}")
                if latest - job.status().best_model == args.patience:
                    print(f"no better model in {args.patience} rounds, so stopping early")
                    job.finish()
            time.sleep(0.5)
        if not latest:
            raise SystemExit(f"no site has trained: see the ledgers in {args.ledgers}")
        fedscaffold.torch.load(model, job.weights("best"))
        torch.save(model.state_dict(), args.output)
        _, accuracy = task.loss_and_accuracy(model, test)
        print(
            f"saved model {job.status().best_model} to {args.output}: test accuracy {accuracy:.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=task.DEBIAN_DIRECTORY)
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--patience", type=int, default=5)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--ledgers", type=Path, default=Path("fashion-ledgers"))
    parser.add_argument("--output", type=Path, default=Path("fashion-private-best.pt"))
    args = parser.parse_args()
    with LocalService() as service:
        coordinate(service.address, args)
