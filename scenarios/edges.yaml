description: How slow the backhaul must be for aggregating at the edge to pay

clients: 40
seeds: 10
payload: 1MB

problem:
  data: digits
  validation_fraction: 0.15
  partition: {kind: dirichlet, alpha: 0.1}

fleet:
  compute: {kind: lognormal, median: 100ms/step, sigma: 0.3}
  download: 100Mbit/s
  upload: 40Mbit/s
  latency: 5ms
  cell: {clients: 10, ingress: 100Mbit/s, egress: 200Mbit/s, aggregation_time: 100ms}
server: {aggregation_time: 100ms}

sweep:
  fleet.cell.backhaul:
    - {download: 1000Mbit/s, upload: 1000Mbit/s, latency: 10ms}
    - {download: 100Mbit/s, upload: 100Mbit/s, latency: 10ms}
    - {download: 30Mbit/s, upload: 30Mbit/s, latency: 10ms}
    - {download: 10Mbit/s, upload: 10Mbit/s, latency: 10ms}
    - {download: 1Mbit/s, upload: 1Mbit/s, latency: 10ms}

defaults: {batch_size: 16}

methods:                         # 36 settings each; the cohort of `hierarchical` is for each of the 4 cells
  fedavg:
    tune: {lr: [1, 3, 10], local_steps: [3, 10, 30], cohort: [4, 10, 20, 40]}
  hierarchical:
    tune: {lr: [1, 3, 10], local_steps: [3, 10, 30], cohort: [5, 10], edge_rounds: [1, 3]}

tune: {seeds: 3}
target: {test_accuracy: 0.9}
stop: {rounds: 60, at_target: true}
evaluate: {every: 1, metrics: [test_accuracy]}
