"""Flower's real Server, ServerApp and ClientApp, with function calls in place of the network."""

import itertools
from types import SimpleNamespace

import numpy as np
from flwr.app import Context, Error, Message, RecordDict
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.compat.client.client import maybe_call_get_properties
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

OK = Status(Code.OK, "")
_ids = itertools.count(1)


class Connection(ClientProxy):
    """Like Flower's, it has an id that no other connection has had."""

    def __init__(self, client=None, cid=None):
        super().__init__(cid or f"{next(_ids):04}")
        self.client = client

    def get_properties(self, ins, timeout, group_id):
        return maybe_call_get_properties(self.client.to_client(), ins)

    def fit(self, ins, timeout, group_id):
        return self.client.to_client().fit(ins)

    def evaluate(self, ins, timeout, group_id):
        return self.client.to_client().evaluate(ins)

    def get_parameters(self, ins, timeout, group_id):
        raise AssertionError("the strategy has the initial parameters")

    def reconnect(self, ins, timeout, group_id):
        raise AssertionError("only start_server disconnects its clients")


class FractionManager(SimpleClientManager):
    """Has the methods of FL4Health's managers, and like them refuses `sample`."""

    def sample(self, *args, **kwargs):
        raise NotImplementedError

    def sample_all(self, min_num_clients=None, criterion=None):
        return list(self.clients.values())

    def sample_fraction(self, sample_fraction, min_num_clients=None, criterion=None):
        return self.sample_all()[: int(sample_fraction * len(self.clients))]


def manager_of(clients, kind=SimpleClientManager):
    manager = kind()
    for client in clients:
        manager.register(client if isinstance(client, ClientProxy) else Connection(client))
    return manager


def disconnect(manager, client):
    manager.unregister(next(c for c in manager.all().values() if c.client is client))


def run(strategy, manager, rounds):
    server = Server(client_manager=manager, strategy=strategy)
    server.set_max_workers(1)
    return server.fit(rounds, timeout=None)[0]


def packed(*values, shape=(3,)):
    """A number stands for a tensor filled with it."""
    return ndarrays_to_parameters(
        [v if isinstance(v, np.ndarray) else np.full(shape, float(v)) for v in values]
    )


def numbers(tensors):
    """The value that fills each tensor."""
    arrays = parameters_to_ndarrays(tensors) if hasattr(tensors, "tensors") else tensors
    assert all(np.all(array == array.flat[0]) for array in arrays)
    return [array.flat[0].item() for array in arrays]


def fit_result(*values, examples=1, metrics=None, connection=None):
    return connection or Connection(), FitRes(OK, packed(*values), examples, metrics or {})


def evaluation(loss, examples, metrics=None, connection=None):
    return connection or Connection(), EvaluateRes(OK, loss, examples, metrics or {})


class LocalGrid(Grid):
    """Each message and reply goes through Flower's serialisation. A node's config is its own."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app, node_configs):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.app, self.nodes, self.sent = app, {}, []
        self.drops = lambda message, config: False
        for config in node_configs:
            self.connect(config)

    def connect(self, config):
        self.nodes[1000 + next(_ids)] = config

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in map(_through_the_wire, messages):
            self.sent.append(message)
            node = message.metadata.dst_node_id
            context = Context(1, node, self.nodes[node], RecordDict(), {})
            try:
                reply = self.app(_through_the_wire(message), context)
            except Exception as error:
                reply = Message(Error(2, repr(error)), reply_to=message)
            if not self.drops(message, self.nodes[node]):
                replies.append(_through_the_wire(reply))
        return replies

    set_run = create_message = push_messages = pull_messages = None


def _through_the_wire(message):
    return message_from_proto(message_to_proto(message))
