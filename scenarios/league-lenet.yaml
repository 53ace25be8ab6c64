# A family of the league in docs/time-aware.md. On its own it tunes every method for its loss at `stop.time`;
# analysis/league.py races them to the loss that uniform has then.
description: "League: LeNet-5 on MNIST, with exponential delays"

clients: 50
seeds: 5

problem:
  data: {kind: mnist, samples: 2000}
  partition: {kind: classes, per_client: [1, 6]}
  model: lenet5
  l2: 1e-3

fleet:
  compute: {kind: exponential, mean: 1s}   # a client's whole job, transfers included

defaults:
  cohort: 5
  local_steps: 10
  batch_size: 16
  lr: {kind: inverse, initial: 0.1, decay: 0.01}
  tune: {lr.initial: [0.015, 0.03, 0.06, 0.12, 0.24, 0.48]}

methods:                         # none keeps more than 5 clients busy
  uniform: {sampler: uniform}
  adaptive: {sampler: {kind: adaptive, pilot: free, pilot_rounds: 15, times: oracle}}
  oort: {sampler: oort}
  over_selection: {sampler: uniform, cohort: 4, over_selection: 1.25}
  fedbuff: {algorithm: fedbuff, sampler: {kind: weighted, replacement: false}, concurrency: 5, buffer: 5}
  scaffold: {algorithm: scaffold, sampler: uniform}
  time_aware: {algorithm: time_aware}

stop: {time: 3min}
evaluate: {metrics: [train_loss], every: 4s}
tune: {seeds: 1}
