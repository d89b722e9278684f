"""train_site.py INVITATION [FOLDER]: one site. It can be killed at any time, and started again."""

import sys

from task import LEARNING_RATE, STEPS, Shard

from fedscaffold import Client, Evaluation

invitation, *folder = sys.argv[1:]
with Client.from_file(invitation, state_dir=folder[0] if folder else None) as client:
    shard = Shard(client.name)

    def evaluate(weights: dict) -> Evaluation:
        loss, accuracy = shard.loss_and_accuracy(weights["w"])
        return Evaluation(loss=loss, examples=shard.size, metrics={"accuracy": accuracy})

    print(f"{client.name} has joined job {client.job!r} with {shard.size} examples")
    for round in client.rounds(evaluate=evaluate):
        w = shard.train(round.weights["w"], round.correction["w"])
        round.submit({"w": w}, lr_sum=STEPS * LEARNING_RATE, examples=shard.size)
