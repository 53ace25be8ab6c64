# Luo et al., "Tackling System and Statistical Heterogeneity for Federated Learning with Adaptive Client Sampling"
# (INFOCOM 2022). docs/adaptive-sampling.md sets the results beside the paper's.
description: "Luo et al.'s simulation 1: five ways to sample clients, on Synthetic(1, 1) with exponential delays"

clients: 100
seeds: 50                        # each seed redraws the data and the delays

problem:
  data: {kind: synthetic, alpha: 1, beta: 1, samples: 20509}
  model: logistic
  l2: 1e-3

fleet:
  compute: {kind: exponential, mean: 1s}   # a client's whole job, transfers included; drawn once

defaults:
  algorithm: fedavg
  cohort: 10
  local_steps: 50
  batch_size: 24
  lr: {kind: inverse, initial: 0.1}
  aggregation: unbiased

methods:
  uniform: {sampler: {kind: uniform, replacement: true}}
  weighted: {sampler: weighted}
  statistical: {sampler: statistical}
  full: {sampler: full}
  # The paper's accounting. Plain `adaptive` pays for its pilots and measures the clients' times itself.
  adaptive: {sampler: {kind: adaptive, pilot: free, times: oracle}}

stop: {time: 15min}
target: {test_accuracy: 0.753}   # the paper's
