# A family of the league in docs/time-aware.md. On its own it tunes every method for its loss at `stop.time`;
# analysis/league.py races them to the loss that uniform has then.
description: "League: a slow fifth of the clients alone holds two classes"

clients: 100
seeds: 8

problem:
  data: {kind: mnist, samples: 5000}
  partition: {kind: 'fedsim_des.problems.reserved:Reserved', classes: 2, holders: 20}
  model: logistic
  l2: 1e-3

fleet:
  - name: fast
    share: 0.8
    compute: {kind: lognormal, median: 50ms/step, sigma: 0.3}
    download: 0.1s
    upload: 0.2s
  - name: slow                   # the last 20 clients, which hold all eights and nines
    share: 0.2
    compute: {kind: lognormal, median: 500ms/step, sigma: 0.3}
    download: 1s
    upload: 2s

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
  adaptive: {sampler: {kind: adaptive, pilot: free, times: oracle}}
  oort: {sampler: oort}
  over_selection: {sampler: uniform, cohort: 8, over_selection: 1.25}
  fedbuff: {algorithm: fedbuff, sampler: {kind: weighted, replacement: false}, concurrency: 10, buffer: 10}
  scaffold: {algorithm: scaffold, sampler: uniform}
  time_aware: {algorithm: time_aware}

stop: {time: 25min}
evaluate: {metrics: [train_loss]}
tune: {seeds: 2}
