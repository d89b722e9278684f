import opacus
import pytest
import torch
from flwr.app import ArrayRecord

from fedscaffold import FedScaffoldError
from fedscaffold_flower import OpacusScaffold, Scaffold, serverapp
from tests.flower.in_process import fit_result, numbers, packed
from tests.support.deployment import Deployment


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("secured")) as deployment:
        yield deployment


@pytest.fixture
def admin(secured, job_name):
    where = {"address": secured.address, "job": job_name}
    return where | {"token": secured.admin_token, "tls": secured.tls}


def test_the_admin_token_acts_for_every_client_over_tls(admin):
    with Scaffold(initial_parameters=packed(0), trainable=[0], **admin) as strategy:
        parameters, _ = strategy.aggregate_fit(1, [fit_result(1, 2), fit_result(3, 4)], [])
        assert numbers(parameters) == [2, 3]
        assert admin["token"] not in repr(strategy) + repr(vars(strategy._bridge))


def test_the_other_strategies_pass_their_credentials_on(admin):
    model = opacus.GradSampleModule(torch.nn.Linear(1, 1))
    with (
        OpacusScaffold(model=model, **admin) as first,
        serverapp.Scaffold(model=model, **admin) as second,
    ):
        job = second.open_job(ArrayRecord(model.state_dict()))
        assert job.status().created_at == first.job.status().created_at


def test_a_wrong_token_is_refused_when_the_strategy_is_made(admin):
    with pytest.raises(FedScaffoldError, match="token"):
        Scaffold(initial_parameters=packed(0), trainable=[0], **admin | {"token": "w" * 43})
