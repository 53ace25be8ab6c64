"""Federated training over real TCP and shaped links, to hold the simulator's clock against."""
