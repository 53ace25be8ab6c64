description: What differential privacy and secure aggregation cost in time, on phones that train at night

clients: 1200
seeds: 5

problem:
  data: digits
  partition: iid

payload: 20MB                    # time the transfers as if the model were this large

fleet:
  compute: {kind: lognormal, median: 6s/step, sigma: 0.5}
  download: 20Mbit/s
  upload: {kind: lognormal, median: 3Mbit/s, sigma: 0.5}
  latency: 50ms
  availability: {kind: diurnal, share: 0.3, peak: 2h}

server: {detect_after: 1min}

defaults: {sampler: poisson, cohort: 40, aggregation: mean, deadline: 5min, local_steps: 5, lr: 0.05}

methods:
  plain: {}
  secure: {secure_aggregation: &secure {neighbours: 20, bits: 32}}   # as many bits as a plain upload has
  private: {privacy: &private {clip: 0.3, noise: 1.5}}
  private and secure: {privacy: *private, secure_aggregation: *secure}

stop: {time: 12h}
target: {test_accuracy: 0.8}
