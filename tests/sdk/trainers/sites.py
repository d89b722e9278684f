"""One small problem under each trainer, with the same settings."""

from dataclasses import dataclass, field

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import fedscaffold.lightning
import fedscaffold.transformers
from fedscaffold import Client

X = torch.arange(42.0).view(14, 3).square().sin()
ROWS = [{"x": x, "labels": x[:1] - x[1:2] * x[2:], "row": i} for i, x in enumerate(X)]
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Network(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(dropout), nn.Linear(4, 1)
        )
        self.batches = []

    def forward(self, x, labels, row):
        if self.training:
            self.batches.append(row.tolist())
        return {"loss": (self.layers(x) - labels).square().mean()}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@dataclass(kw_only=True)
class Settings:
    """An epoch has 7 batches."""

    steps: int = -1
    epochs: int = -1
    accumulate: int = 1
    clip: float = 0.5
    bfloat16: bool = False
    dropout: float = 0.0
    shuffle: bool = False
    stream: bool = False
    schedule: str = "linear"
    validate: bool = True
    trainer: dict = field(default_factory=dict)

    @property
    def data(self):
        return Stream() if self.stream else ROWS


class Module(lightning.LightningModule):
    def __init__(self, network, schedule="linear"):
        super().__init__()
        self.network, self.schedule = network, schedule

    def training_step(self, batch):
        loss = self.network(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.network(**batch)["loss"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        schedulers = torch.optim.lr_scheduler
        if self.schedule == "linear":
            steps = self.trainer.estimated_stepping_batches
            config = {"scheduler": schedulers.LinearLR(optimizer, 1, 0, steps), "interval": "step"}
        elif self.schedule == "by epoch":
            config = {"scheduler": schedulers.CosineAnnealingLR(optimizer, self.trainer.max_epochs)}
        elif self.schedule == "plateau":
            scheduler = schedulers.ReduceLROnPlateau(optimizer, **ALWAYS_A_PLATEAU)
            config = {"scheduler": scheduler, "monitor": "val_loss"}
        else:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": config}


ALWAYS_A_PLATEAU = {"factor": 0.5, "patience": 1, "threshold": 1e9, "threshold_mode": "abs"}


class LightningSite:
    def __init__(self, **settings):
        given = Settings(**settings)
        self.network = Network(given.dropout)
        self.model = Module(self.network, given.schedule)
        self.trainer = lightning.Trainer(
            max_steps=given.steps,
            max_epochs=given.epochs,
            accumulate_grad_batches=given.accumulate,
            gradient_clip_val=given.clip,
            **{"precision": "bf16-mixed" if given.bfloat16 else 32} | QUIET | given.trainer,
        )
        self.loaders = [DataLoader(given.data, 2, shuffle=given.shuffle)]
        if given.validate:  # with a generator, it draws no seed from the training's
            self.loaders.append(DataLoader(ROWS, 4, generator=torch.Generator()))

    def alone(self):
        self.trainer.fit(self.model, *self.loaders)

    def join(self, client, **options):
        fedscaffold.lightning.fit(client, self.trainer, self.model, *self.loaders, **options)


def arguments(**given):
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return transformers.TrainingArguments(**quiet | given)


class TransformersSite:
    def __init__(self, **settings):
        given = Settings(**settings)
        self.model = self.network = Network(given.dropout)
        schedule = {
            "linear": {"warmup_steps": 2},
            "by epoch": {"lr_scheduler_type": "cosine", "warmup_steps": 0.25},
            "constant": {"lr_scheduler_type": "constant"},
            "plateau": {
                "lr_scheduler_type": "reduce_lr_on_plateau",
                "lr_scheduler_kwargs": ALWAYS_A_PLATEAU,
                "eval_strategy": "epoch",
            },
        }
        args = arguments(
            max_steps=given.steps,
            num_train_epochs=given.epochs,
            gradient_accumulation_steps=given.accumulate,
            max_grad_norm=given.clip,
            bf16=given.bfloat16,
            learning_rate=0.05,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=4,
            train_sampling_strategy="random" if given.shuffle else "sequential",
            **schedule[given.schedule] | given.trainer,
        )
        self.trainer = transformers.Trainer(
            self.model,
            args,
            train_dataset=given.data,
            eval_dataset=ROWS if given.validate else None,
        )

    def alone(self):
        self.trainer.train()

    def join(self, client, **options):
        fedscaffold.transformers.train(client, self.trainer, **options)


class ScriptedClient(Client):
    """Runs its manual job by a script, and stops at the script's end as if the job had.

    A step is "train", "discard" (train in a round that is then discarded), or a function.
    """

    def __init__(self, sites, script):
        super().__init__(sites.address, job=sites.job.name, name="a")
        self.sites, self.script = sites, script

    def rounds(self, *, evaluate=None):
        for step in self.script:
            if callable(step):
                step()
                continue
            self.sites.job.open_round([self.name])
            yield self.fetch_round()
            (self.sites.job.close_round if step == "train" else self.sites.job.abort_round)()


def assert_same_model(weights, model):
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(torch.as_tensor(weights[name]), tensor, rtol=0, atol=2e-6)
