import warnings

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch import optim
from torch.utils.data import DataLoader, SubsetRandomSampler

import fedscaffold.lightning
import fedscaffold.torch
from fedscaffold import CorruptData, InvalidRequest, WrongState
from tests.sdk.trainers.sites import (
    QUIET,
    ROWS,
    LightningSite,
    Module,
    Network,
    ScriptedClient,
    Stream,
    assert_same_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:the gradients look clipped")]


def site_of(kind, schedule="constant", **settings):
    site = LightningSite(**settings)
    site.model = kind(site.network, schedule)
    return site


class TwoOptimizers(Module):
    """Manual optimization, as a GAN has it."""

    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.network(**batch)["loss"])
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        layers = self.network.layers
        first, second = optim.Adam(layers[:2].parameters()), optim.SGD(layers[2:].parameters(), 0.1)
        return [first, second], [optim.lr_scheduler.ExponentialLR(second, 0.9)]


class OwnClipping(Module):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        torch.nn.utils.clip_grad_value_(self.parameters(), 0.01)


class PlainSGD(Module):
    def configure_optimizers(self):
        return optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("unit", ["epochs", "steps"])
def test_manual_optimization_with_two_optimizers_equals_the_run_alone(federate, unit):
    alone = site_of(TwoOptimizers, clip=None, **{unit: 6})
    alone.alone()
    sites = federate(site_of(TwoOptimizers).model, rounds=3)
    for rounds in (1, 2) if unit == "epochs" else (3,):
        with ScriptedClient(sites, ["train"] * rounds) as client:
            site_of(TwoOptimizers, clip=None, **{unit: 2}).join(client, state_dir="state")
    assert_same_model(sites.job.weights(), alone.model)


class NumPySchedule(TwoOptimizers):
    def configure_optimizers(self):
        optimizers, _ = super().configure_optimizers()
        return optimizers, [optim.lr_scheduler.LambdaLR(optimizers[1], lambda n: np.cos(n / 10))]


def test_a_rate_that_numpy_worked_out_outlasts_a_restart(federate):
    (alone := site_of(NumPySchedule, clip=None, epochs=2)).alone()
    sites = federate(site_of(NumPySchedule).model, rounds=2)
    for _ in range(2):
        with ScriptedClient(sites, ["train"]) as client:
            site_of(NumPySchedule, clip=None, epochs=1).join(client, state_dir="state")
    assert_same_model(sites.job.weights(), alone.model)


def test_a_schedule_that_cannot_be_read_is_refused_with_the_remedy(lone_job, tmp_path):
    (tmp_path / "schedule.pt").write_bytes(b"cut short")
    with pytest.raises(CorruptData, match=r"schedule\.pt is damaged.*delete it"):
        lone_job(site_of(TwoOptimizers, clip=None, epochs=1), state_dir=tmp_path)


class OwnClippingSGD(OwnClipping, PlainSGD):
    pass


class ClipsInAHook(PlainSGD):
    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, 0.01, "value")


class ManualSGD(PlainSGD):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.network(**batch)["loss"])
        self.clip_gradients(self.optimizers(), 0.01, "value")
        self.optimizers().step()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (PlainSGD, {"clip": 0.01, "trainer": {"gradient_clip_algorithm": "value"}}),
        (OwnClippingSGD, {"clip": None}),
        (ClipsInAHook, {"clip": None}),
        (ManualSGD, {"clip": None}),
    ],
)
def test_each_way_to_clip_comes_after_the_correction(federate, kind, settings):
    site = site_of(kind, steps=1, **settings)
    sites = federate(site.model, rounds=2, corrected=["*"]).join("a")
    sites.set_variate("b", 1000.0)
    before = sites.job.weights()
    with ScriptedClient(sites, ["train"]) as client:
        site.join(client)
    for name, _ in site.model.named_parameters():
        np.testing.assert_allclose(before[name] - sites.job.weights()[name], 0.1 * 0.01, rtol=1e-3)


def test_plain_sgd_without_clipping_uploads_one_copy(lone_job):
    job = lone_job(site_of(PlainSGD, steps=2, clip=None), 1)
    size = sum(array.nbytes for array in job.weights().values())
    assert job.history()[0].participants["a"].bytes_up == size


def test_a_loss_scaler_changes_nothing(lone_job):
    def site(steps):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**19))
        made = LightningSite(steps=steps, validate=False, schedule="constant")
        made.trainer = lightning.Trainer(
            max_steps=steps, gradient_clip_val=0.5, plugins=plugin, **QUIET
        )
        return made

    (alone := site(16)).alone()
    assert alone.trainer.precision_plugin.scaler.get_scale() < 2**19  # it has skipped steps
    assert_same_model(lone_job(site(8), 2).weights(), alone.model)


def test_with_both_limits_a_round_ends_at_the_first(lone_job):
    for settings, batches in ({"epochs": 1, "steps": 9}, 7), ({"epochs": 1, "steps": 4}, 4):
        lone_job(site := LightningSite(**settings), 2)
        assert len(site.network.batches) == 2 * batches
        assert (site.trainer.max_epochs, site.trainer.max_steps) == tuple(settings.values())


def test_a_data_module_and_the_older_package_work(federate):
    class Older(pytorch_lightning.LightningModule):
        training_step, validation_step = Module.training_step, Module.validation_step
        configure_optimizers, schedule = Module.configure_optimizers, "linear"

    (alone := LightningSite(steps=6)).alone()
    module = Older()
    module.network = Network()
    data = pytorch_lightning.LightningDataModule()
    data.train_dataloader = data.val_dataloader = lambda: DataLoader(ROWS, 2)
    trainer = pytorch_lightning.Trainer(max_steps=3, gradient_clip_val=0.5, **QUIET)
    sites = federate(module, manual=False, rounds=2, min_clients=1)
    fedscaffold.lightning.fit(sites["a"], trainer, module, datamodule=data)
    assert_same_model(sites.job.weights(), alone.model)
    assert len(sites.job.evaluations()) == 3


def test_the_default_logger_checkpoints_and_progress_bar_work(lone_job, tmp_path):
    site = LightningSite(epochs=1)
    site.trainer = lightning.Trainer(max_epochs=1, accelerator="cpu")
    assert len(lone_job(site).evaluations()) == 4
    assert [path.name for path in tmp_path.rglob("*.ckpt")] == ["epoch=2-step=21.ckpt"]


def test_checkpoints_hold_only_the_sites_own_weights(lone_job, tmp_path):
    """The job's models are better, since its server's step is twice the site's."""

    class Validated(lightning.Callback):
        def on_validation_end(self, trainer, module):
            module.validated.append((trainer.global_step, module.weight.item()))

    class Descends(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.validated = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, batch):
            return self.weight.sum()

        def validation_step(self, batch):
            self.log("val_loss", self.weight.sum())

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), lr=1)

    best = callbacks.ModelCheckpoint(tmp_path, monitor="val_loss")
    given = {"callbacks": [best, Validated()], "enable_checkpointing": True}
    site = LightningSite(steps=3, clip=None, trainer=given | {"val_check_interval": 2})
    site.model = Descends()
    lone_job(site, 1, {"server_learning_rate": 2})
    assert site.model.validated == [(2, -2)]
    assert torch.load(best.best_model_path)["state_dict"]["weight"] == -2


class Warns(PlainSGD):
    def training_step(self, batch):
        warnings.warn("a module's own warning", stacklevel=1)
        return super().training_step(batch)


def test_a_modules_warning_is_not_repeated_at_each_batch(lone_job):
    with warnings.catch_warnings(record=True, action="default") as shown:
        lone_job(site_of(Warns, steps=6, validate=False), 1)
    assert sum("module's own" in str(each.message) for each in shown) == 1


class ReturnsItsLoss(Module):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return torch.tensor(1.0 + dataloader_idx)


class LogsNoLoss(Module):
    def validation_step(self, batch):
        self.log("accuracy", 1.0)


def test_several_validation_loaders_are_weighed_by_their_examples(lone_job):
    site = site_of(ReturnsItsLoss, steps=1)
    site.loaders[1] = [DataLoader(ROWS, 4), DataLoader(ROWS[:6], 4)]
    evaluation = lone_job(site, 1).evaluations()[0]
    assert (evaluation.loss, evaluation.examples) == (pytest.approx((14 + 2 * 6) / 20), 20)


def test_a_validation_without_a_loss_says_what_to_log(lone_job):
    with pytest.warns(match="log 'val_loss'"):
        job = lone_job(site_of(LogsNoLoss, steps=1), 1)
    assert (job.status().model, job.evaluations()) == (1, [])


class Stops(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


@pytest.mark.parametrize("limit", [{"steps": 3}, {"epochs": 1}])
def test_a_trainer_that_stops_within_a_round_submits_nothing(federate, limit):
    site = LightningSite(**limit, trainer={"callbacks": [Stops()]})
    sites = federate(site.model, rounds=2)
    with ScriptedClient(sites, ["train"]) as client, pytest.raises(WrongState, match="stopped in"):
        site.join(client)
    assert sites.job.status().submitted == 0


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"callbacks": [callbacks.EarlyStopping("val_loss")]}, "job.finish"),
        ({"max_time": "00:01:00:00"}, "max_time"),
        ({"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "averaging="),
        ({"strategy": "ddp_spawn", "devices": 2}, "strategy='ddp'"),
    ],
)
def test_a_trainer_that_cannot_be_right_is_refused(lone_job, settings, reason):
    with pytest.raises(InvalidRequest, match=reason):
        lone_job(LightningSite(steps=1, trainer=settings))


def test_a_trainer_without_a_limit_is_refused(lone_job):
    site = LightningSite()
    site.trainer = lightning.Trainer(**QUIET)
    with pytest.raises(InvalidRequest, match="max_epochs or max_steps"):
        lone_job(site)


def test_a_wrapped_optimizer_in_a_train_block_points_to_fit(federate):
    (site := LightningSite(steps=1)).alone()
    block = federate(site.model).torch_round(site.model, site.model.optimizers())
    with pytest.raises(InvalidRequest, match=r"fedscaffold\.lightning\.fit"), block:
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("limit", "loaders", "examples"),
    [
        ({"steps": 2}, DataLoader(ROWS, 2), 14),
        ({"epochs": 3}, DataLoader(ROWS, 4, drop_last=True), 14),
        ({"steps": 2}, DataLoader(ROWS, 2, sampler=SubsetRandomSampler(range(6))), 6),
        ({"steps": 2}, [DataLoader(ROWS, 2), DataLoader(ROWS[:4], 2)], 18),
        ({"epochs": 2}, DataLoader(Stream(), 2), 14),
        ({"steps": 2}, DataLoader(Stream(), 2), None),
    ],
)
def test_the_updates_examples_are_the_size_of_the_data(lone_job, limit, loaders, examples):
    class FirstLoader(Module):
        def training_step(self, batch):
            return super().training_step(batch[0] if isinstance(batch, list) else batch)

    site = LightningSite(**limit)
    site.model, site.loaders = FirstLoader(site.network, "constant"), [loaders]
    assert [each.participants["a"].examples for each in lone_job(site, 2).history()] == [
        examples
    ] * 2
