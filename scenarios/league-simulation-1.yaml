# A family of the league in docs/time-aware.md. On its own it tunes every method for its loss at `stop.time`;
# analysis/league.py races them to the loss that uniform has then.
description: "League: Luo et al.'s simulation 1, Synthetic(1, 1) with exponential delays"

clients: 100
seeds: 30

problem:
  data: {kind: synthetic, alpha: 1, beta: 1, samples: 20509}
  model: logistic
  l2: 1e-3

fleet:
  compute: {kind: exponential, mean: 1s}   # a client's whole job, transfers included

defaults:
  cohort: 10
  local_steps: 50
  batch_size: 24
  lr: {kind: inverse, initial: 0.1, decay: 0.01}
  tune:
    lr:
      - {kind: inverse, initial: 0.01, decay: 0.003}
      - {kind: inverse, initial: 0.03, decay: 0.02}
      - {kind: inverse, initial: 0.1, decay: 0.02}
      - {kind: inverse, initial: 0.1, decay: 0.2}
      - {kind: inverse, initial: 0.3, decay: 0.1}
      - {kind: inverse, initial: 0.3, decay: 0.4}
      - {kind: inverse, initial: 1, decay: 0.5}
      - {kind: inverse, initial: 1, decay: 2}

methods:                         # none keeps more than 10 clients busy
  uniform: {sampler: uniform}
  adaptive: {sampler: {kind: adaptive, pilot: free, times: oracle}}
  oort: {sampler: oort}
  over_selection: {sampler: uniform, cohort: 8, over_selection: 1.25}
  fedbuff: {algorithm: fedbuff, sampler: {kind: weighted, replacement: false}, concurrency: 10, buffer: 10}
  scaffold: {algorithm: scaffold, sampler: uniform}
  time_aware: {algorithm: time_aware}

stop: {time: 5min}
evaluate: {metrics: [train_loss]}
tune: {seeds: 3}
