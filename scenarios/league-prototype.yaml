# A family of the league in docs/time-aware.md. On its own it tunes every method for its loss at `stop.time`;
# analysis/league.py races them to the loss that uniform has then.
description: "League: the delays of Luo et al.'s prototype, on MNIST"

clients: 40
seeds: 8

problem:
  data: {kind: mnist, samples: 6000}
  partition: {kind: classes, per_client: [1, 10]}
  model: logistic
  l2: 1e-3

fleet:
  compute: {kind: uniform, low: 0.187s, high: 7.159s}   # a client's whole job, transfers included

defaults:
  cohort: 4
  local_steps: 50
  batch_size: 24
  lr: {kind: inverse, initial: 0.1, decay: 0.01}
  tune:
    lr:
      - {kind: inverse, initial: 0.03, decay: 0.003}
      - {kind: inverse, initial: 0.1, decay: 0.003}
      - {kind: inverse, initial: 0.1, decay: 0.03}
      - {kind: inverse, initial: 0.3, decay: 0.01}
      - {kind: inverse, initial: 0.3, decay: 0.1}
      - {kind: inverse, initial: 1, decay: 0.03}
      - {kind: inverse, initial: 1, decay: 0.3}
      - {kind: inverse, initial: 3, decay: 0.5}
      - {kind: inverse, initial: 10, decay: 2}

methods:                         # none keeps more than 4 clients busy
  uniform: {sampler: uniform}
  adaptive: {sampler: {kind: adaptive, pilot: free, times: oracle}}
  oort: {sampler: oort}
  over_selection: {sampler: uniform, cohort: 3, over_selection: 1.33}
  fedbuff: {algorithm: fedbuff, sampler: {kind: weighted, replacement: false}, concurrency: 4, buffer: 4}
  scaffold: {algorithm: scaffold, sampler: uniform}
  time_aware: {algorithm: time_aware}

stop: {time: 15min}
evaluate: {metrics: [train_loss]}
tune: {seeds: 2}
