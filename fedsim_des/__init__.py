"""A discrete-event simulator of federated learning."""

__version__ = "0.1.0"
