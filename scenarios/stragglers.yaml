description: Synchronous rounds against a deadline and FedBuff, with stragglers and dropouts

clients: 100
seeds: 10

problem:
  data: {kind: synthetic, alpha: 1, beta: 1, samples: 20509}
  l2: 1e-3

fleet:
  compute: {kind: lognormal, median: 50ms/step, sigma: 0.5}
  download: 200ms                # a duration for each model-sized vector
  upload: 500ms
  stragglers: {probability: 0.1, slowdown: 8}
  dropout: {probability: 0.05}

server: {detect_after: 10s}

defaults: {local_steps: 20, batch_size: 24, lr: 0.01, sampler: weighted}

methods:                         # each keeps at most 10 clients busy
  synchronous: {cohort: 10}
  deadline: {cohort: 10, deadline: {kind: quantile, quantile: 0.8}}
  partial work: {cohort: 10, deadline: 2.5s, partial_work: true}
  fedbuff: {algorithm: fedbuff, concurrency: 10, buffer: 10}

stop: {time: 20min}
target: {train_loss: 0.9}
