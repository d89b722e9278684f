"""A site. It keeps nothing between messages; the server sends its correction."""

import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedscaffold.torch
from digits_app.task import load_data, make_model, score
from fedscaffold_flower import clientapp

app = ClientApp()


def own_data(context: Context) -> tuple[torch.Tensor, torch.Tensor]:
    return load_data(int(context.node_config["site"]), int(context.run_config["sites"]))


@app.train()
def train(message: Message, context: Context) -> Message:
    images, labels = own_data(context)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=context.run_config["learning-rate"])
    round = clientapp.Round(message)
    with fedscaffold.torch.train(round, model, optimizer) as run:
        for _ in range(int(context.run_config["local-steps"])):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        run.report(examples=len(labels), metrics={"loss": loss})
    return round.reply()


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    images, labels = own_data(context)
    model = make_model()
    fedscaffold.torch.load(model, clientapp.named_weights(message))
    metrics = MetricRecord({**score(model, images, labels), "num-examples": len(labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@app.query("fedscaffold_name")
def name(message: Message, context: Context) -> Message:
    return clientapp.name_reply(message, f"site-{context.node_config['site']}")
