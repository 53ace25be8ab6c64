# A family of the league in docs/time-aware.md. On its own it tunes every method for its loss at `stop.time`;
# analysis/league.py races them to the loss that uniform has then.
# docs/traces.md says where to get the two sets of logs.
description: "League: measured 3G and 4G links are the bottleneck"

clients: 100
seeds: 8

problem:
  data: {kind: mnist, samples: 5000}
  partition: {kind: dirichlet, alpha: 0.3}
  model: {kind: mlp, hidden: [30]}
  l2: 1e-3

payload: 1MB

fleet:
  - name: 3G
    share: 0.5
    compute: {kind: lognormal, median: 20ms/step, sigma: 0.5}
    latency: 100ms
    download: {kind: trace, format: hsdpa, path: ../data/norway-hsdpa}
    upload: {kind: trace, format: hsdpa, path: ../data/norway-hsdpa, base: 0.5}
  - name: 4G
    share: 0.5
    compute: {kind: lognormal, median: 20ms/step, sigma: 0.5}
    latency: 30ms
    download: {kind: trace, format: belgium, path: ../data/belgium-4g}
    upload: {kind: trace, format: belgium, path: ../data/belgium-4g, base: 0.25}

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

stop: {time: 90min}
evaluate: {metrics: [train_loss]}
tune: {seeds: 2}
