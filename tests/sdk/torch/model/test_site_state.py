import copy
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from fedscaffold import CorruptData, Evaluation, InvalidRequest, InvalidUpdate, WrongState
from fedscaffold.torch import load, train
from tests.sdk.torch.slope import DEVICE, Slope, assert_filled, descend


class Personal(nn.Module):
    def __init__(self, outputs=1):
        super().__init__()
        self.body, self.bn, self.head = nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, outputs)
        self.to(DEVICE, torch.float64)

    def forward(self, x):
        return (self.head(self.bn(self.body(x).tanh())) - 1).square().mean()


LOCAL = ["bn.*", "head.*"]
X = torch.arange(10, dtype=torch.float64, device=DEVICE).view(5, 2) / 10


def test_a_local_tensor_is_neither_sent_nor_loaded_nor_corrected(federate):
    sites = federate(Slope("vw"), local=["w"]).make_correction_one()
    model = Slope("vw")
    nn.init.constant_(model.w, 5)
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    with sites.torch_round(model, optimizer):
        descend(model, optimizer, 2.0)
    assert list(sites.job.weights()) == ["v"]
    assert_filled(sites.job.weights(), -1.5)
    assert model.w.tolist() == [4, 4, 4]


def test_a_site_that_restarts_each_round_trains_as_one_that_never_did(federate, tmp_path):
    model = Personal()
    alone = copy.deepcopy(model)
    sites = federate(model, local=LOCAL)
    for order in (1, -1, 1):
        optimizer = optim.Adam(list(model.parameters())[::order], lr=0.05)
        with sites.torch_round(model, optimizer, state_dir=tmp_path / "new" / "state"):
            descend(model, optimizer, X, steps=2)
        model = Personal()
    descend(alone, optim.Adam(alone.parameters(), lr=0.05), X, steps=6)
    load(model, sites.job.weights(), state_dir=tmp_path / "new" / "state")
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert [path.name for path in (tmp_path / "new" / "state").iterdir()] == ["site-state.pt"]


def test_changes_between_rounds_and_the_scripts_learning_rate_stand(federate, tmp_path):
    model = Slope("vw")
    sites = federate(model, local=["w"])
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.5)
    with sites.torch_round(model, optimizer, state_dir=tmp_path):
        descend(model, optimizer, 2.0)
    nn.init.constant_(model.w, 10)
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.5)
    group = optimizer.param_groups[0]
    with sites.torch_round(model, optimizer, state_dir=tmp_path):
        group["lr"] = 2
        descend(model, optimizer, 2.0)
    assert model.w.tolist() == [10 - 2 * (0.5 * 2 + 2)] * 3


def test_a_refused_update_is_not_saved(federate, tmp_path):
    model = Slope("vw")
    sites = federate(model, local=["w"])
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(InvalidUpdate), sites.torch_round(model, optimizer, state_dir=tmp_path):
        descend(model, optimizer, float("nan"))
    assert not list(tmp_path.iterdir())


def test_a_restored_job_keeps_its_state_and_a_recreated_one_does_not(federate, tmp_path):
    model = Slope()
    sites = federate(model)
    optimizer = optim.SGD(model.parameters())
    with sites.torch_round(model, optimizer, state_dir=tmp_path):
        descend(model, optimizer, 1.0)
    round = sites.invite()
    round._header.ticket.instance += ".restored"
    with pytest.raises(ZeroDivisionError), train(round, model, optimizer, state_dir=tmp_path):
        _ = 1 / 0
    sites.job.delete()
    sites = federate(model, name=sites.job.name)
    block = sites.torch_round(model, optimizer, state_dir=tmp_path)
    with pytest.raises(InvalidRequest, match="its own state_dir"), block:
        pytest.fail("the block ran")


def rewrite(path, **changes):
    torch.save(torch.load(path) | changes, path)


@pytest.mark.parametrize(
    ("restart", "error", "reason"),
    [
        ({"member": "b"}, InvalidRequest, "belongs to member 'a'"),
        ({"outputs": 2}, InvalidRequest, r"'head.weight' has shape \(2, 3\), not \(1, 3\)"),
        ({"kind": optim.RMSprop}, InvalidRequest, "state of Adam, not of RMSprop"),
        ({"edit": lambda p: rewrite(p, version=2)}, InvalidRequest, "format version 2"),
        ({"edit": lambda p: rewrite(p, tensors=None)}, CorruptData, "damaged"),
        ({"edit": lambda p: p.write_bytes(p.read_bytes()[:500])}, CorruptData, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_kept(federate, tmp_path, restart, error, reason):
    model, path = Personal(), tmp_path / "site-state.pt"
    sites = federate(model, local=LOCAL)
    optimizer = optim.Adam(model.parameters())
    with sites.torch_round(model, optimizer, state_dir=tmp_path):
        descend(model, optimizer, X)
    restart.get("edit", str)(path)
    before = path.read_bytes()
    model = Personal(restart.get("outputs", 1))
    optimizer = restart.get("kind", optim.Adam)(model.parameters())
    block = sites.torch_round(model, optimizer, restart.get("member", "a"), state_dir=tmp_path)
    with pytest.raises(error, match=reason), block:
        pytest.fail("the block ran")
    assert path.read_bytes() == before


def test_a_state_of_format_version_1_opens_and_continues(federate, tmp_path):
    """It holds w = -2 and a momentum of 2, and has no owner."""
    shutil.copy(Path(__file__).with_name("site-state-v1.pt"), tmp_path / "site-state.pt")
    model = Slope("vw")
    sites = federate(model, local=["w"])
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.5)
    with sites.torch_round(model, optimizer, state_dir=tmp_path):
        descend(model, optimizer, 2.0)
    assert model.w.tolist() == [-2 - (0.5 * 2 + 2)] * 3


@pytest.mark.parametrize(("version", "warned"), [("2.9.1+cpu", True), ("2.10.0", False)])
def test_a_torch_that_loads_files_unsafely_is_named(
    federate, tmp_path, monkeypatch, recwarn, version, warned
):
    model = Slope()
    sites = federate(model)
    with sites.torch_round(model, torch.optim.SGD(model.parameters()), state_dir=tmp_path):
        pass
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    with sites.torch_round(model, torch.optim.SGD(model.parameters()), state_dir=tmp_path):
        pass
    assert any(f"torch {version} " in str(each.message) for each in recwarn) == warned


def personal_round(sites, model, name="a", **options):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with sites.torch_round(model, optimizer, name, **options):
        descend(model, optimizer, X)


@pytest.mark.parametrize(
    ("directory", "error", "reason"),
    [
        (None, WrongState, "trained in 1 of the job's rounds, but this call has no state_dir"),
        ("empty", WrongState, "its state_dir holds no state, so the local tensors 'bn.weight'"),
        ("b", InvalidRequest, "belongs to member 'b'"),
    ],
)
def test_a_restart_without_the_local_tensors_is_refused(
    federate, tmp_path, directory, error, reason
):
    sites = federate(Personal(), local=LOCAL)
    for name in "ab":  # the second is a newcomer to a running job
        personal_round(sites, Personal(), name, state_dir=tmp_path / name)
    with pytest.raises(error, match=reason):
        personal_round(sites.join("a"), Personal(), state_dir=directory and tmp_path / directory)
    assert sites.job.status().submitted == 0


def test_a_model_that_still_holds_its_local_tensors_needs_no_state_dir(federate):
    sites = federate(model := Personal(), local=LOCAL)
    personal_round(sites, model)
    personal_round(sites.join("a"), nn.DataParallel(model.float().double()))
    assert model.bn.num_batches_tracked == 2


def test_a_site_that_has_lost_its_state_can_say_so_once(federate, tmp_path):
    sites = federate(Personal(), local=LOCAL)
    personal_round(sites, Personal())
    (tmp_path / "go-on-without-state").touch()
    personal_round(sites, model := Personal(), state_dir=tmp_path)
    assert model.bn.num_batches_tracked == 1
    (tmp_path / "site-state.pt").unlink()
    with pytest.raises(WrongState, match="an empty file named go-on-without-state"):
        personal_round(sites, Personal(), state_dir=tmp_path)


@pytest.mark.parametrize(("restarts", "directory"), [(False, None), (True, "a"), (True, None)])
def test_no_model_is_evaluated_without_the_local_tensors(federate, tmp_path, restarts, directory):
    sites = federate(model := Personal(), local=LOCAL, manual=False, rounds=1, min_clients=1)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def evaluate(weights):
        scored = Personal() if restarts else copy.deepcopy(model)
        load(scored, weights, state_dir=directory and tmp_path / directory)
        return Evaluation(loss=scored.eval()(X).item(), examples=len(X))

    round = next(sites["a"].rounds(evaluate=evaluate))
    with train(round, model, optimizer, state_dir=tmp_path / "a"):
        descend(model, optimizer, X)
    rounds = (sites.join("a") if restarts else sites)["a"].rounds(evaluate=evaluate)
    if restarts and not directory:
        with pytest.raises(WrongState, match="load in evaluate"):
            next(rounds)
    else:
        assert list(rounds) == []
        assert sites.job.evaluations()[-1].loss == pytest.approx(model.eval()(X).item())
