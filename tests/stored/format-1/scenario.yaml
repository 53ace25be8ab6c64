name: format 1
clients: 3
seeds: [0, 1]
instance: per_seed
problem:
  model: {kind: logistic, bias: true}
  l2: 0.0
  dtype: float32
  metrics: {}
  data: {kind: synthetic, alpha: 1.0, beta: 1.0, samples: 60, features: 2, classes: 2}
  validation_fraction: 0.0
  test_clients: seen
  weights: samples
fleet:
  compute: [1s, 2s, 4s]
  download: 0
  upload: 500ms
  latency: 0
  speed: 1
  power: {compute: 2W, download: 0, upload: 0}
server: {aggregation_time: 0, detect_after: 0}
costs: {arbitrary: 3.0, random: 1.0, delegate: 1.0, capacity: 3}
methods:
  everyone: {sampler: full}
  learning:
    sampler: statistical
    cohort: 2
    tune:
      lr: [0.1, 1]
stop: {rounds: 4, at_target: false}
target: {train_loss: 0.68, sustain: 1}
tune: {seeds: 1}
