import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from opacus import GradSampleModule

from fedscaffold import PolicyRefusal
from fedscaffold.torch import train
from fedscaffold_flower import FitRound, OpacusScaffold, clientapp, named_weights, serverapp
from tests.flower.in_process import LocalGrid, manager_of, run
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


def train_privately(round, ledger, unprotected=()):
    site = PrivateSite()
    budget = site.budget(ledger, unprotected=unprotected)
    with train(round, site.model, site.optimizer, privacy=budget):
        site.epoch()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("quick_rdp")
@pytest.mark.parametrize("api", ["strategy", "message"])
def test_a_client_with_a_budget_is_asked_to_evaluate_only_if_listed(on_service, tmp_path, api):
    lists, evaluated, app = {"silent": [], "willing": ["evaluations"]}, [], ClientApp()

    class Private(NumPyClient):
        def __init__(self, name):
            self.name = name

        def fit(self, parameters, config):
            round = FitRound(parameters, config)
            train_privately(round, tmp_path / self.name, lists[self.name])
            return round.result()

        def evaluate(self, parameters, config):
            evaluated.append(self.name)
            named_weights(parameters, config)
            return 1.0, 16, {}

    @app.train()
    def fit(message, context):
        round, name = clientapp.Round(message), context.node_config["name"]
        train_privately(round, tmp_path / name, lists[name])
        return round.reply()

    @app.evaluate()
    def evaluate(message, context):
        evaluated.append(context.node_config["name"])
        clientapp.named_weights(message)
        result = MetricRecord({"loss": 1.0, "num-examples": 16})
        return Message(RecordDict({"metrics": result}), reply_to=message)

    if api == "strategy":
        model = GradSampleModule(network())
        strategy = on_service(OpacusScaffold, model=model, variates_on="service")
        run(strategy, manager_of(map(Private, lists)), 1)
    else:
        strategy = on_service(serverapp.Scaffold, model=network())
        grid = LocalGrid(app, [{"name": name} for name in lists])
        strategy.start(grid, ArrayRecord(network().state_dict()), 1)
    assert evaluated == ["willing"]
    assert [len(each.members) for each in strategy.job.evaluations()] == [1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("quick_rdp")
def test_one_that_is_asked_anyway_or_trains_without_its_budget_refuses(on_service, tmp_path):
    class Private(NumPyClient):
        def fit(self, parameters, config):
            self.request, round = (parameters, config), FitRound(parameters, config)
            train_privately(round, tmp_path / str(id(self)))
            return round.result()

    strategy = on_service(OpacusScaffold, model=GradSampleModule(network()), variates_on="service")
    run(strategy, manager_of([client := Private(), Private()]), 2)
    parameters, config = client.request
    site, block = PrivateSite(), FitRound(parameters, config)
    with (
        pytest.raises(PolicyRefusal, match="without its Budget"),
        train(block, site.model, site.optimizer),
    ):
        pytest.fail("the block ran")
    del config["fedscaffold.counted_rounds"]  # which only a request to train has
    with pytest.raises(PolicyRefusal, match="its evaluations have no noise"):
        named_weights(parameters, config)
