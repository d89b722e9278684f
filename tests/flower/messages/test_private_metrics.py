import pytest
from flwr.client import NumPyClient
from opacus import GradSampleModule

from fedscaffold.torch import train
from fedscaffold_flower import FitRound, OpacusScaffold
from tests.flower.in_process import manager_of, run
from tests.sdk.opacus.private_site import PrivateSite, network


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("quick_rdp")
@pytest.mark.parametrize(("unprotected", "sent"), [([], {}), (["metrics"], {"loss": 1})])
def test_a_client_with_a_budget_sends_metrics_only_if_listed(
    on_service, tmp_path, unprotected, sent
):
    class Private(NumPyClient):
        def fit(self, parameters, config):
            round, site = FitRound(parameters, config), PrivateSite()
            budget = site.budget(tmp_path / str(id(self)), unprotected=unprotected)
            with train(round, site.model, site.optimizer, privacy=budget) as block:
                site.epoch()
                block.report(metrics={"loss": 1})
            return round.result()

    model = GradSampleModule(network())
    strategy = on_service(OpacusScaffold, model=model, variates_on="service")
    run(strategy, manager_of([Private(), Private()]), 1)
    parts = strategy.job.history()[0].participants.values()
    assert [(part.outcome, part.metrics) for part in parts] == [("counted", sent)] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("quick_rdp")
def test_a_client_that_has_lost_its_ledger_trains_no_more(on_service, tmp_path):
    class Private(NumPyClient):
        def __init__(self, forgets):
            self.forgets = forgets

        def fit(self, parameters, config):
            round, site = FitRound(parameters, config), PrivateSite()
            budget = site.budget(tmp_path / f"{id(self)}-{self.forgets and round.number}")
            with train(round, site.model, site.optimizer, privacy=budget):
                site.epoch()
            return round.result()

    model = GradSampleModule(network())
    strategy = on_service(OpacusScaffold, model=model, variates_on="service")
    run(strategy, manager_of([Private(forgets=n == 0) for n in range(4)]), 2)
    assert [len(summary.counted) for summary in strategy.job.history()] == [4, 3]
