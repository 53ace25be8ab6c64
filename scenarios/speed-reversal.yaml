# What was learnt about the clients' speeds goes out of date. See docs/adaptive-sampling.md.
description: Fast and slow clients trade places after eight minutes, under a frozen and an online sampler

clients: 50
seeds: 20

problem:
  data: digits
  partition: {kind: dirichlet, alpha: 0.5}
  model: logistic

fleet:
  - name: fast at first
    share: 0.5
    compute: {kind: lognormal, median: 1s, sigma: 0.3}
    speed: {kind: steps, points: [[0s, 1], [8min, 0.1]]}   # a job in progress changes pace too
  - name: slow at first
    share: 0.5
    compute: {kind: lognormal, median: 1s, sigma: 0.3}
    speed: {kind: steps, points: [[0s, 0.1], [8min, 1]]}

defaults: {cohort: 5, local_steps: 10, batch_size: 16, lr: 0.1, aggregation: unbiased}

methods:
  uniform: {sampler: {kind: uniform, replacement: true}}
  frozen: {sampler: {kind: adaptive, pilot: none}}     # learns each client's time from its first jobs
  online: {sampler: {kind: adaptive, online: true}}    # keeps learning, and forgets

stop: {time: 1h}
target: {train_loss: 0.25}
