# A family of the league in docs/time-aware.md. On its own it tunes every method for its loss at `stop.time`;
# analysis/league.py races them to the loss that uniform has then.
description: "League: clients come and go, drop out, and swap speeds"

clients: 100
seeds: 8

problem:
  data: {kind: mnist, samples: 5000}
  partition: {kind: dirichlet, alpha: 0.3}
  model: logistic
  l2: 1e-3

fleet:                           # a day takes ten minutes; the halves swap speeds after five
  - name: fast first
    share: 0.5
    compute: {kind: lognormal, median: 50ms/step, sigma: 0.5}
    speed: {kind: steps, points: [[0s, 1], [5min, 0.2]]}
    download: 0.2s
    upload: 0.4s
    dropout: {probability: 0.1}
    availability: {kind: diurnal, period: 10min, share: 0.4}
  - name: slow first
    share: 0.5
    compute: {kind: lognormal, median: 50ms/step, sigma: 0.5}
    speed: {kind: steps, points: [[0s, 0.2], [5min, 1]]}
    download: 0.2s
    upload: 0.4s
    dropout: {probability: 0.1}
    availability: {kind: diurnal, period: 10min, share: 0.4}

defaults:
  cohort: 10
  local_steps: 20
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

methods:                         # none keeps more than 10 clients busy
  uniform: {sampler: uniform}
  adaptive:
    sampler: adaptive
    tune:
      sampler: [{kind: adaptive, pilot: free, times: oracle}, {kind: adaptive, online: true}]
      lr:
        - {kind: inverse, initial: 0.3, decay: 0.01}
        - {kind: inverse, initial: 0.3, decay: 0.1}
        - {kind: inverse, initial: 1, decay: 0.1}
        - {kind: inverse, initial: 3, decay: 0.5}
  oort: {sampler: oort}
  over_selection: {sampler: uniform, cohort: 8, over_selection: 1.25}
  fedbuff: {algorithm: fedbuff, sampler: {kind: weighted, replacement: false}, concurrency: 10, buffer: 10}
  scaffold: {algorithm: scaffold, sampler: uniform}
  time_aware: {algorithm: time_aware}

stop: {time: 20min}
evaluate: {metrics: [train_loss]}
tune: {seeds: 2}
