"""Neither the job's evaluations nor a restart change what the user's hooks do."""

import copy
import random

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import grad_norm
from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fedscaffold import Client, InvalidRequest
from tests.sdk.trainers.sites import (
    ROWS,
    LightningSite,
    Module,
    ScriptedClient,
    TransformersSite,
    assert_same_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*changed outside")]


class Restart(BaseException):
    pass


class Interrupted(Client):
    """Ends its process as a crash would, when it is given round `until`."""

    until = None

    def rounds(self, *, evaluate=None):
        for round in super().rounds(evaluate=evaluate):
            if round.number == self.until:
                raise Restart
            yield round

    def __exit__(self, *exception):
        self.close()


@pytest.fixture
def compare(federate):
    """Runs `make(rounds)` alone, and as a job's lone site. Gives the job and both last sites."""

    def run(make, restarts=(), **options):
        lightning.seed_everything(1, verbose=False)
        (alone := make(4)).alone()
        sites = federate(make(1).model, manual=False, min_clients=1, rounds=4)
        for until in (*restarts, None):
            lightning.seed_everything(1, verbose=False)
            with Interrupted(sites.address, job=sites.job.name, name="a") as client:
                client.until = until
                try:
                    (site := make(1)).join(client, **options)
                except Restart:
                    assert until
        assert_same_model(sites.job.weights(), alone.model)
        assert site.network.batches == alone.network.batches[-len(site.network.batches) :]
        return sites.job, alone, site

    return run


def loss_of(site):
    return site.network.eval()(**default_collate(ROWS))["loss"].item()


def swap(model, shadow):
    for name, parameter in model.named_parameters():
        parameter.data, shadow[name] = shadow[name], parameter.data


class Averages(lightning.Callback):
    """A moving average, which takes the weights' place in each validation."""

    def on_fit_start(self, trainer, module):
        self.shadow = {name: p.detach().clone() for name, p in module.named_parameters()}
        self.twin, self.seen = copy.deepcopy(module.network), []

    def on_train_batch_end(self, trainer, module, *_):
        for name, parameter in module.named_parameters():
            self.shadow[name].lerp_(parameter.detach(), 0.01)
        self.twin.layers[3].bias.data.lerp_(module.network.layers[3].bias.data, 0.1)

    def on_validation_start(self, trainer, module):
        swap(module, self.shadow)

    def on_validation_end(self, trainer, module):
        swap(module, self.shadow)
        loss, bias = trainer.callback_metrics["val_loss"], self.twin.layers[3].bias
        self.seen.append((trainer.global_step, loss.item(), bias.item()))


class Habits(Module):
    """Keeps a history and a best score, draws numbers, and halves its rate at each validation."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.history, self.validations = [], torchmetrics.SumMetric()

    def training_step(self, batch):
        return super().training_step(batch) * (1 + random.random() + np.random.rand())

    def on_validation_epoch_end(self):
        self.history.append((self.current_epoch, random.random(), np.random.rand()))
        self.validations(1)
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class Growing(Module):
    def train_dataloader(self):
        return DataLoader(ROWS[: 4 + 2 * self.current_epoch], 2)

    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters(), lr=0.1)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class WithBackbone(Module):
    backbone = property(lambda self: self.network.layers[0])

    def configure_optimizers(self):
        return optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)


class UnfreezesOnce(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch < 2:
            module.network.layers[0].requires_grad_(trainer.current_epoch == 1)


def under_lightning(unit, *, kind=Module, hooks=list, schedule="constant", trainer=(), **settings):
    def make(rounds):
        work = {unit: {"epochs": 1, "steps": 5}[unit] * rounds}
        given = dict(trainer) | {"callbacks": hooks()}
        site = LightningSite(**work, **settings, trainer=given)
        site.model = kind(site.network, schedule)
        if kind is Growing:
            site.loaders[0] = None
        return site

    return make


RELOADS = {"reload_dataloaders_every_n_epochs": 1}
FROM_THE_ROUND = {
    "longer epochs": {"kind": Growing, "trainer": RELOADS},
    "growing accumulation": {
        "schedule": "linear",
        "hooks": lambda: [callbacks.GradientAccumulationScheduler({1: 2, 2: 3})],
    },
    "backbone fine-tuning": {
        "kind": WithBackbone,
        "hooks": lambda: [callbacks.BackboneFinetuning(1)],
    },
    "a hook for one epoch": {"hooks": lambda: [UnfreezesOnce()]},
}


@pytest.mark.parametrize("unit", ["epochs", "steps"])
@pytest.mark.parametrize("case", ["longer epochs", "backbone fine-tuning"])
def test_a_restart_without_state_replays_the_epochs_beginnings(compare, unit, case):
    compare(under_lightning(unit, **FROM_THE_ROUND[case]), (3, 4))


class SetsTheRate(lightning.Callback):
    """Its third rate is the first again."""

    def on_train_epoch_end(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] *= 2 if trainer.current_epoch == 1 else 0.5


@pytest.mark.parametrize("restarts", [(2,), (3, 4)])
def test_a_rate_that_a_hook_has_set_outlasts_a_restart_without_state(compare, restarts):
    make = under_lightning("epochs", kind=WithBackbone, hooks=lambda: [SetsTheRate()])
    compare(make, restarts)


@pytest.mark.filterwarnings("error:a restart would lose")
def test_a_site_that_sets_no_rate_needs_no_folder(compare, monkeypatch, tmp_path):
    # Looking into it fails even for root, as it does for others in a home that is not theirs.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("x" * 300)))
    compare(under_lightning("epochs", kind=WithBackbone))


@pytest.mark.parametrize("case", FROM_THE_ROUND)
def test_so_does_one_with_state(compare, case):
    compare(under_lightning("steps", **FROM_THE_ROUND[case]), (2, 4), state_dir="state")


@pytest.mark.parametrize(
    ("unit", "restarts"), [("epochs", ()), ("epochs", (3,)), ("steps", (2, 4))]
)
def test_a_moving_average_is_neither_disturbed_nor_reported_as_the_jobs(compare, unit, restarts):
    make = under_lightning(unit, hooks=lambda: [Averages()], shuffle=True, dropout=0.3)
    job, alone, site = compare(make, restarts, state_dir="state")
    ours, theirs = (each.trainer.callbacks[0].seen for each in (site, alone))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert job.evaluations()[-1].loss == pytest.approx(loss_of(alone), rel=1e-4)


@pytest.mark.parametrize(
    ("unit", "restarts"), [("epochs", ()), ("epochs", (3,)), ("steps", (2, 4))]
)
def test_a_modules_own_hooks_see_only_its_own_validations(compare, unit, restarts):
    _, alone, site = compare(under_lightning(unit, kind=Habits), restarts, state_dir="state")
    assert site.model.history == alone.model.history
    assert restarts or site.model.validations.compute() == len(alone.model.history)


def test_rounds_that_a_site_sits_out_move_it_through_epochs_of_other_lengths(federate):
    make = under_lightning("steps", kind=Growing, trainer=RELOADS)
    (alone := make(4)).alone()
    sites = federate((site := make(1)).model, rounds=4, weighting="uniform")
    script = ["train", lambda: sites.set_variate("b", 0), "train", "discard", "train"]
    with ScriptedClient(sites, script) as client:
        site.join(client)
    by_round = [alone.network.batches[start : start + 5] for start in (0, 10, 15, 15)]
    assert site.network.batches == [batch for batches in by_round for batch in batches]


class Buckets:
    """A batch sampler whose number of batches depends on the epoch."""

    epoch = 0
    sampler = property(lambda self: self)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 7 - self.epoch % 3

    def __iter__(self):
        return ([2 * batch, 2 * batch + 1] for batch in range(len(self)))


class Dwindling(IterableDataset):
    def __init__(self, module):
        self.module = module

    def __iter__(self):
        return iter(ROWS[2 * self.module.current_epoch :])


class ByHand(Growing):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.network(**batch)["loss"])
        self.optimizers().step()
        self.lr_schedulers().step()


@pytest.mark.parametrize(
    ("unit", "kind", "loader", "state_dir"),
    [
        ("epochs", Growing, lambda _: DataLoader(ROWS, batch_sampler=Buckets()), None),
        ("steps", Growing, lambda _: DataLoader(ROWS, batch_sampler=Buckets()), None),
        ("epochs", Growing, lambda module: DataLoader(Dwindling(module), 2), "state"),
        ("steps", ByHand, lambda _: DataLoader(ROWS, 2, shuffle=True), "state"),
    ],
    ids=["buckets", "buckets by steps", "a stream", "manual optimization"],
)
def test_a_restart_finds_its_place_in_any_data(compare, unit, kind, loader, state_dir):
    def make(rounds):
        site = under_lightning(unit, kind=kind, clip=None)(rounds)
        site.model.train_dataloader, site.loaders[0] = lambda: loader(site.model), None
        return site

    _, alone, site = compare(make, (3, 4), state_dir=state_dir)
    assert site.trainer.global_step == alone.trainer.global_step


def test_logged_metric_objects_score_each_model_alone(compare):
    class Scores(Module):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.scores, self.seen = (
                torchmetrics.MetricCollection(torchmetrics.MeanSquaredError()),
                [],
            )

        def validation_step(self, batch):
            super().validation_step(batch)
            self.scores.update(self.network.layers(batch["x"]), batch["labels"])
            self.log_dict(self.scores)

        def on_validation_end(self):
            self.seen.append(self.trainer.callback_metrics["MeanSquaredError"].item())

    job, alone, site = compare(under_lightning("epochs", kind=Scores))
    assert site.model.seen == pytest.approx(alone.model.seen, rel=1e-4)
    for each in job.evaluations():
        assert each.metrics["MeanSquaredError"] == pytest.approx(each.loss, rel=1e-4)
    assert job.history()[-1].metrics.keys() == {"loss"}


def test_a_schedule_that_the_first_release_saved_still_resumes(federate, tmp_path):
    (alone := LightningSite(epochs=4, schedule="plateau")).alone()
    sites = federate(LightningSite().model, rounds=4)
    for _ in range(2):
        with ScriptedClient(sites, ["train"] * 2) as client:
            LightningSite(epochs=1, schedule="plateau").join(client, state_dir=tmp_path)
        saved = torch.load(tmp_path / "schedule.pt")
        fields = "version", "rounds", "kinds", "groups", "schedulers"
        torch.save({field: saved[field] for field in fields}, tmp_path / "schedule.pt")
    assert_same_model(sites.job.weights(), alone.model)


def test_lightnings_own_callbacks_do_as_they_would_alone(compare, tmp_path):
    def make(rounds):
        hooks = [
            callbacks.ModelCheckpoint(tmp_path / str(rounds), monitor="val_loss", save_top_k=2),
            callbacks.LearningRateMonitor("epoch"),
            callbacks.Timer(),
            callbacks.DeviceStatsMonitor(cpu_stats=False),
            callbacks.OnExceptionCheckpoint(tmp_path),
            callbacks.SpikeDetection(warmup=100),
        ]
        logger = CSVLogger(tmp_path, f"logs-{rounds}")
        given = {"logger": logger, "enable_checkpointing": True, "enable_progress_bar": True}
        return under_lightning("epochs", hooks=lambda: hooks, trainer=given)(rounds)

    def validations_in(folder):
        rows = [np.genfromtxt(f, delimiter=",", names=True) for f in folder.rglob("metrics.csv")]
        return sorted(v for each in rows for v in np.ravel(each["val_loss"]) if v == v)

    compare(make, (3,), state_dir="state")
    ours, theirs = (sorted(file.name for file in (tmp_path / each).iterdir()) for each in "14")
    assert ours == theirs
    assert validations_in(tmp_path / "logs-1") == pytest.approx(validations_in(tmp_path / "logs-4"))


class SwapsAtTheStart(Module):
    def on_validation_start(self):
        self.network.layers[0].weight.data.zero_()


class SwapsInTheStep(Module):
    def validation_step(self, batch):
        shadow = {name: torch.zeros_like(p) for name, p in self.named_parameters()}
        swap(self, shadow)
        super().validation_step(batch)
        swap(self, shadow)


@pytest.mark.parametrize("kind", [SwapsAtTheStart, SwapsInTheStep])
def test_a_module_that_validates_other_weights_is_refused_before_any_step(lone_job, kind):
    site = under_lightning("epochs", kind=kind)(1)
    with pytest.raises(InvalidRequest, match="other weights in place of the job's"):
        lone_job(site)
    assert site.network.batches == []


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.ModelPruning("l1_unstructured"),
        callbacks.BatchSizeFinder(),
        callbacks.LearningRateFinder(),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_a_callback_that_cannot_be_right_is_refused_before_any_step(lone_job, callback):
    site = under_lightning("epochs", hooks=lambda: [callback])(1)
    with pytest.raises(InvalidRequest, match=type(callback).__name__):
        lone_job(site)
    assert site.network.batches == []


def test_a_norm_for_each_layer_is_trimmed_and_the_update_counts(lone_job):
    class LogsNorms(Module):
        def on_before_optimizer_step(self, optimizer):
            self.log_dict(grad_norm(self, 2))

        def on_validation_epoch_end(self):
            self.log_dict({f"the recall of the class with number {n}": 1.0 for n in range(300)})

        def training_step(self, batch):
            return super().training_step(batch) + sum(p.sum() for p in self.encoder)

    site = under_lightning("steps", kind=LogsNorms)(1)
    site.model.encoder = nn.ParameterList(torch.zeros(1) for _ in range(300))
    with pytest.warns(match="longest names"):
        job = lone_job(site, 1)
    assert {"loss", "grad_2.0_norm_total"} < job.history()[0].metrics.keys()
    assert job.evaluations()[-1].loss == pytest.approx(loss_of(site), rel=1e-4)


class Watches(transformers.TrainerCallback):
    """Unfreezes a layer in one epoch, and notes what it is shown."""

    def __init__(self):
        self.seen = []

    def on_epoch_begin(self, args, state, control, model, **_):
        if state.epoch < 2:
            model.layers[0].requires_grad_(state.epoch == 1)
        self.seen.append((state.epoch, -1, -1))

    def on_step_end(self, args, state, control, **_):
        self.seen.append((state.epoch, state.global_step, random.random()))

    def on_evaluate(self, args, state, control, metrics, **_):
        evaluations = sum("eval_loss" in entry for entry in state.log_history)
        self.seen.append((state.epoch, evaluations, metrics["eval_loss"]))


@pytest.mark.parametrize(
    ("work", "restarts"), [({"epochs": 1}, ()), ({"epochs": 1}, (3,)), ({"steps": 5}, (2, 4))]
)
def test_a_trainers_callback_sees_what_it_would_alone(compare, work, restarts):
    def make(rounds):
        longer = {unit: count * rounds for unit, count in work.items()}
        given = {"eval_strategy": "steps", "eval_steps": 4}
        site = TransformersSite(**longer, shuffle=True, dropout=0.3, trainer=given)
        site.trainer.add_callback(Watches)
        return site

    _, alone, site = compare(make, restarts, state_dir="state")
    ours, theirs = (each.trainer.pop_callback(Watches).seen for each in (site, alone))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_running_count_is_no_metric(lone_job):
    class Counts(transformers.Trainer):
        def log(self, logs, *arguments):
            super().log(logs | {"num_tokens": 100.0 * self.state.global_step}, *arguments)

    site = TransformersSite(steps=2)
    site.trainer = Counts(site.model, site.trainer.args, train_dataset=ROWS)
    assert lone_job(site, 1).history()[0].metrics.keys() == {"loss", "grad_norm", "learning_rate"}


@pytest.mark.parametrize("Site", [LightningSite, TransformersSite])
def test_a_job_without_rounds_only_evaluates(lone_job, Site):
    (evaluation,) = lone_job(site := Site(steps=2), 0).evaluations()
    assert (evaluation.loss, site.network.batches) == (pytest.approx(loss_of(site), rel=1e-5), [])
