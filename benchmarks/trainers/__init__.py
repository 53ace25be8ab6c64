"""FedAvg on a workload in other software. Each module has a `train` that `Bench.race` can time."""
