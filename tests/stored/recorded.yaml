# Every algorithm and sampler, on a calm and on a rough fleet. tests/test_recorded.py holds their results still.
clients: 12
seeds: 2
problem:
  data: {kind: synthetic, samples: 600, features: 6, classes: 4}
  model: {kind: mlp, hidden: [5]}
  dtype: float64
fleet:
  compute: {kind: lognormal, median: 30ms/step, sigma: 0.7}
  download: 400kbit/s
  upload: {kind: lognormal, median: 60kbit/s, sigma: 0.5}
  latency: 20ms
  transport: ideal
  power: {compute: 2W}
costs: {arbitrary: 3, random: 2, capacity: 6}
defaults: {cohort: 4, concurrency: 5, local_steps: 3, batch_size: 8, lr: 0.05}
methods:
  full: {sampler: full}
  uniform: {prox: 0.1, server_optimizer: adam, optimizer: {kind: sgd, momentum: 0.5}}
  weighted: {sampler: weighted, local_epochs: 1, server_optimizer: yogi}
  fixed: {sampler: {kind: fixed, probabilities: [1, 2, 3, 4, 1, 2, 3, 4, 1, 2, 3, 4]}, server_optimizer: momentum}
  statistical: {sampler: statistical}
  adaptive: {sampler: {kind: adaptive, pilot_rounds: 3}}
  adaptive_free: {sampler: {kind: adaptive, pilot: free, pilot_rounds: 5, times: oracle}}
  adaptive_online: {sampler: {kind: adaptive, online: true}, deadline: 0.4s}
  adaptive_limited: {sampler: {kind: adaptive, c: 1, times: oracle, limits: {energy: 100J}}}
  oort: {sampler: oort, over_selection: 1.3}
  oort_measured: {sampler: {kind: oort, times: measured}, deadline: 0.3s}
  power_of_choice: {sampler: power_of_choice}
  tiered: {sampler: tiered, deadline: quantile, late: finish}
  partial: {deadline: 0.25s, partial_work: true, quorum: 2}
  top_k: {compression: {kind: top_k, fraction: 0.2}}
  quantize: {compression: {kind: quantize, bits: 4, error_feedback: false}}
  fedasync: {}
  fedbuff: {buffer: 3}
  fedbuff_weighted: {algorithm: fedbuff, buffer: 2, sampler: weighted, staleness: hinge}
  gd: {}
  scaffnew: {probability: 0.3}
  scaffold: {}
  scaffold_1: {algorithm: scaffold, option: 1}
  scaffold_paper: {algorithm: scaffold, charge: paper}
  scaffold_paper_1: {algorithm: scaffold, charge: paper, option: 1}
  feddyn: {}
  saber: {}
  icgm: {}
  icgm_svrg: {algorithm: icgm, estimator: svrg, prox: 2, smoothness: 20}
  icgm_saga: {algorithm: icgm, estimator: saga, prox: 2, smoothness: 20, delegate: [0, 1]}
  icgm_rg_svrg: {algorithm: icgm, estimator: rg_svrg, prox: 2, smoothness: 20, start: cheap}
  icgm_storm: {algorithm: icgm, estimator: storm, prox: 2, smoothness: 20, delegate: fastest}
  icgm_sarah: {algorithm: icgm, estimator: sarah, prox: 2, smoothness: 20}
  time_aware: {}
  time_aware_unfolded: {algorithm: time_aware, without: [folding]}
stop: {rounds: 15}
evaluate: {every: 15, metrics: [train_loss]}
sweep:
  fleet.availability: [null, {kind: markov, mean_online: 3s, mean_offline: 1s}]
