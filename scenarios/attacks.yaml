description: Each defence against each attack, for FedAvg and FedBuff

clients: 50
seeds: 3

problem:
  data: digits
  model: {kind: mlp, hidden: [32]}
  partition: {kind: dirichlet, alpha: 1}

fleet:
  - {name: honest, compute: {kind: lognormal, median: 2s, sigma: 0.3}}
  - name: attackers              # twice as fast, which gains them weight under FedBuff
    share: 0.2
    compute: {kind: lognormal, median: 1s, sigma: 0.3}

defaults: {local_steps: 5, batch_size: 16, lr: 0.3}

methods:
  fedavg: {cohort: 25}
  fedbuff: {concurrency: 25, buffer: 25}

sweep:
  fleet.attackers.attack:
    - null
    - label_flip
    - {kind: sign_flip, scale: 5}
    - {kind: noise, scale: 50}
    - {kind: little_is_enough, z: 1.5}
  defaults.combine:
    - sum
    - median
    - {kind: trimmed_mean, share: 0.3}
    - {kind: krum, share: 0.3}
    - {kind: krum, share: 0.3, keep: auto}
    - geometric_median
    - centered_clip

evaluate: {every: 10, metrics: [test_accuracy]}
stop: {rounds: 40}
