import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import optim
from torch.testing._internal.distributed.fake_pg import FakeStore

from fedscaffold import InvalidRequest, InvalidUpdate, WrongState
from fedscaffold.torch import train
from tests.sdk.torch.slope import Slope, assert_filled, descend


@pytest.fixture
def sites(federate):
    return federate(Slope()).make_correction_one()


@pytest.fixture
def site():
    model = Slope()
    return model, optim.SGD(model.parameters(), lr=0.1)


def assert_uncorrected(model, optimizer):
    before = model.w.detach().clone()
    descend(model, optimizer, 0.0)
    assert torch.equal(model.w, before)


def test_the_block_starts_from_the_jobs_weights_and_leaves_no_hook(sites, site):
    model, optimizer = site
    torch.nn.init.constant_(model.w, 9)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0)
    assert_filled(sites.job.weights(), -0.3)
    assert_uncorrected(model, optimizer)


def test_an_exception_submits_nothing_and_leaves_no_hook(sites, site):
    model, optimizer = site
    round = sites.invite()

    def crash():
        descend(model, optimizer, 50.0)
        raise KeyError("a bad batch")

    with pytest.raises(KeyError, match="a bad batch"), train(round, model, optimizer):
        crash()
    assert sites.job.status().submitted == 0
    assert_uncorrected(model, optimizer)
    with train(round, model, optimizer):
        descend(model, optimizer, 2.0)
    sites.job.close_round()
    assert_filled(sites.job.weights(), -0.3)


def test_reports_reach_the_history(sites, site):
    with sites.torch_round(*site) as run:
        descend(*site, 2.0)
        run.report(examples=40, metrics={"loss": site[0](0.0) + 0.25})
        run.report(metrics={"auc": 0.5})
    part = sites.summary.participants["a"]
    assert (part.examples, part.metrics) == (40, {"loss": 0.25, "auc": 0.5})
    with pytest.raises(WrongState, match="inside"):
        run.report(examples=1)


def test_a_finished_run_does_not_keep_the_rounds_tensors(sites, site):
    round = sites.invite()
    held = [weakref.ref(round.correction["w"]), weakref.ref(round.weights["w"])]
    gc.disable()
    try:
        with train(round, *site) as run:
            descend(*site, 2.0)
        del round
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()
    assert run.steps == 1


def test_blocks_neither_nest_nor_repeat(sites, site):
    round = sites.invite()
    with train(round, *site) as run:
        with pytest.raises(WrongState, match="another train block"), train(round, *site):
            pass
        descend(*site, 2.0)
    with pytest.raises(WrongState, match="runs once"), run:
        pass
    sites.job.close_round()
    assert_filled(sites.job.weights(), -0.3)


def test_stepping_another_optimizer_is_refused(sites, site):
    model, _ = site
    with pytest.raises(InvalidRequest, match="without a step"), sites.torch_round(*site):
        descend(model, optim.SGD(model.parameters()), 2.0)


def test_a_model_that_other_processes_train_too_is_refused(sites, site):
    model, optimizer = site
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
        block = sites.torch_round(parallel, optimizer)
        with pytest.raises(InvalidRequest, match=r"2 processes.*torch\.rounds"), block:
            pytest.fail("the block ran")
    finally:
        torch.distributed.destroy_process_group()


def test_a_diverged_update_is_refused_by_name(sites, site):
    with pytest.raises(InvalidUpdate, match="'w'"), sites.torch_round(*site):
        descend(*site, float("nan"))


@pytest.mark.parametrize("bound", [0, -1, float("nan"), "1"])
def test_max_grad_norm_must_be_positive(sites, site, bound):
    with pytest.raises(InvalidRequest, match="max_grad_norm"):
        train(sites.invite(), *site, max_grad_norm=bound)


def test_a_warm_start_sets_the_variate_and_leaves_the_weights(federate):
    model = Slope()
    sites = federate(model, warm_start=True)
    optimizer = optim.Adam(model.parameters())
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0, steps=3)
    assert sites.summary.number == 0
    assert_filled(sites.job.weights(), 0)
    assert_filled(sites.job.variates("a"), 2)


@pytest.mark.parametrize("extra", ["torch", "opacus", "lightning", "transformers"])
def test_a_missing_extra_is_named(extra):
    program = f"import sys; sys.modules[{extra!r}] = None; import fedscaffold.{extra}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MissingExtra" in result.stderr
    assert f".[{extra}]" in result.stderr


def test_a_block_for_each_epoch_is_refused(federate):
    model = Slope()
    sites = federate(model)
    optimizer, round = optim.SGD(model.parameters()), sites.invite()
    with train(round, model, optimizer):
        descend(model, optimizer, 2.0)
    with pytest.raises(WrongState, match="all of a round's epochs in one train block"):
        train(round, model, optimizer)
