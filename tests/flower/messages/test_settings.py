import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from torch import nn

from fedscaffold.torch import train
from fedscaffold_flower import clientapp
from tests.flower.in_process import LocalGrid


def network(slope):
    return nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(slope))


def test_a_client_whose_model_has_another_setting_does_not_count(message_scaffold):
    app = ClientApp()

    @app.train()
    def fit(message, context):
        round, model = clientapp.Round(message), network(context.node_config["slope"])
        with train(round, model, torch.optim.SGD(model.parameters())):
            pass
        return round.reply()

    strategy = message_scaffold(model=(model := network(0.1)), fraction_evaluate=0)
    grid = LocalGrid(app, [{"slope": slope} for slope in (0.1, 0.1, 0.5)])
    strategy.start(grid, ArrayRecord(model.state_dict()), 1)
    assert len(strategy.job.history()[0].counted) == 2
