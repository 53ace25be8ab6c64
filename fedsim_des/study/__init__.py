"""From a validated scenario to runs, workers, checkpoints and tables."""
