"""SCAFFOLD for Flower, with its state in a fedscaffold service.

`Scaffold`, `OpacusScaffold` and `FitRound` are for Flower's `Strategy` and `NumPyClient`.
`serverapp` and `clientapp` are for its Message API.
"""

from fedscaffold._contract.checks import needs_extra

with needs_extra("flower"):
    from fedscaffold_flower._messages.client_round import FitRound, named_weights
    from fedscaffold_flower._strategy_api.strategy import OpacusScaffold, Scaffold

__all__ = ["FitRound", "OpacusScaffold", "Scaffold", "named_weights"]
