"""The client's side of `fedscaffold_flower.serverapp.Scaffold`, for a `ClientApp`."""

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from fedscaffold._contract.manifest import Tensors
from fedscaffold.errors import InvalidRequest
from fedscaffold_flower._messages.client_round import ClientRound, check_may_evaluate
from fedscaffold_flower._messages.contents import (
    ARRAYS,
    CONFIG,
    CORRECTION,
    EXAMPLES,
    LEAVE,
    METRICS,
    NAME,
    from_record,
    to_record,
    variates_of_update,
)
from fedscaffold_flower._messages.layout import MessageLayout

__all__ = ["Round", "name_reply", "named_weights"]


class Round(ClientRound):
    """Takes the message of a `ClientApp`'s train function. Train it, and return its `reply()`."""

    def __init__(self, message: Message) -> None:
        content = message.content
        config = content.config_records.get(CONFIG, ConfigRecord())
        layout = MessageLayout.from_config(config)
        correction = from_record(content.array_records[CORRECTION], InvalidRequest)
        super().__init__(layout, named_weights(message), correction, config)
        self._message = message

    def reply(self) -> Message:
        if (update := self._submitted()) is None:
            return Message(RecordDict({METRICS: MetricRecord({LEAVE: 1})}), reply_to=self._message)
        metrics = self._metrics_of(update)
        if update.examples is not None:
            metrics[EXAMPLES] = update.examples
        content = RecordDict({ARRAYS: to_record(update.weights), METRICS: MetricRecord(metrics)})
        for form, variates in variates_of_update(update).items():
            content[form] = to_record(variates)
        return Message(content, reply_to=self._message)


def named_weights(message: Message) -> Tensors:
    """The weights in a train or evaluate message."""
    check_may_evaluate(message.content.config_records.get(CONFIG, {}))
    return from_record(message.content.array_records[ARRAYS], InvalidRequest)


def name_reply(message: Message, name: str | int) -> Message:
    """The answer for `@app.query("fedscaffold_name")`, which a strategy with `ask_names` sends."""
    return Message(RecordDict({CONFIG: ConfigRecord({NAME: name})}), reply_to=message)
