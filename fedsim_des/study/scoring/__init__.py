"""When a run's models are scored, and whether they meet the target."""
