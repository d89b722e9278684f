"""Three sites, each with its own digits, train one LightningModule. See docs/lightning.md."""

import multiprocessing

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import fedscaffold.lightning
import fedscaffold.torch
from fedscaffold import Client, Coordinator
from fedscaffold_service import LocalService

SITES, ROUNDS = ["north", "south", "west"], 10


class Classifier(lightning.LightningModule):
    """Nothing in it knows of the job."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 10)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.linear(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        scores = self.linear(images)
        self.log("val_loss", torch.nn.functional.cross_entropy(scores, labels))
        self.log("accuracy", (scores.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        # Here max_epochs is that of the whole job.
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]


def train_site(address: str, site: int) -> None:
    torch.set_num_threads(1)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = TensorDataset(images.float() / 16, labels)
    own, held_out = labels % len(SITES) == site, torch.arange(len(labels)) % 5 == 0
    training = DataLoader(TensorDataset(*digits[own & ~held_out]), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(*digits[own & held_out]), batch_size=256)
    trainer = lightning.Trainer(
        max_epochs=1,  # one round's work
        gradient_clip_val=1.0,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with Client(address, job="digits", name=SITES[site]) as client:
        fedscaffold.lightning.fit(client, trainer, Classifier(), training, validation)


def main() -> None:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["fedscaffold.lightning", "sklearn.datasets"])
    with LocalService() as service, Coordinator(service.address) as coordinator:
        job = fedscaffold.torch.create_job(
            coordinator, "digits", Classifier(), rounds=ROUNDS, sites=SITES
        )
        with processes.Pool(len(SITES)) as pool:
            pool.starmap(train_site, [(service.address, site) for site in range(len(SITES))], 1)
        for evaluation in job.evaluations():
            print(f"model {evaluation.model}: accuracy {evaluation.metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
