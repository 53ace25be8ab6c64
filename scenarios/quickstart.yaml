# Run it with `fedsim-des run FILE`, and see every default with `fedsim-des check FILE`.
description: Three ways to pick clients, on a fleet with a slow fifth

clients: 100
seeds: 10                        # 0..9; each seed redraws the data and the fleet

problem:
  data: digits                   # 1,797 small images that come with the install
  partition: {kind: classes, per_client: [1, 6]}   # a few large clients and many small ones
  model: logistic
  l2: 1e-4

fleet:                           # groups take client ids in order
  - name: fast
    share: 0.8
    compute: {kind: lognormal, median: 20ms/step, sigma: 0.3}
    download: 20Mbit/s
    upload: 5Mbit/s
    latency: 30ms
  - name: slow
    share: 0.2
    compute: {kind: lognormal, median: 200ms/step, sigma: 0.3}
    download: 2Mbit/s
    upload: 500kbit/s
    latency: 100ms

# The price of one contact, by how its clients were chosen, and how many it can reach.
costs: {arbitrary: 3, random: 1, capacity: 10}

defaults:                        # each method takes these unless it sets its own
  algorithm: fedavg
  cohort: 10
  local_steps: 10
  batch_size: 16
  lr: 0.1

methods:
  uniform: {sampler: uniform, aggregation: unbiased}
  weighted: {sampler: weighted}  # in proportion to the clients' data
  full: {sampler: full}          # everyone, ten at a time
  # adaptive: {sampler: adaptive}    # learns who is fast, and whose data matters
  # ours: {algorithm: time_aware}

stop: {time: 12min}
target: {train_loss: 0.6}
