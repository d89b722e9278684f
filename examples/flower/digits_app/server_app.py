"""The server. Its state is in `state-dir`, so a second run goes on where the first stopped."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from digits_app.task import make_model
from fedscaffold_flower.serverapp import Scaffold

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, model = context.run_config, make_model()
    initial = ArrayRecord(model.state_dict())
    with Scaffold(
        model=model,
        job="digits",
        state_dir=str(config["state-dir"]),
        min_available_nodes=int(config["sites"]),
        fraction_evaluate=float(config["fraction-evaluate"]),
        ask_names=True,
    ) as strategy:
        done = strategy.open_job(initial).status().model
        strategy.start(grid, initial, num_rounds=int(config["rounds"]) - done)
