# The quadratic experiment of Jiang, Rodomanov and Stich (2026). Each method is tuned first, on 24 settings.
description: I-CGM and its baselines on similar quadratics, by communication cost

clients: 100
seeds: 10

problem:
  # A flat coordinate would chatter about the penalty's kink under any constant rate, and hide every difference.
  data: {kind: quadratic, dimension: 1000, terms: 5, flat: 0}
  penalty: {kind: log_sum, alpha: 10}
  dtype: float64

costs: {arbitrary: 1, random: 1, capacity: 10}

defaults: {cohort: 10, batch_size: full, local_steps: 20}

methods:
  gd:
    algorithm: gd
    tune:
      lr: [0.008, 0.0085, 0.009, 0.0095, 0.01, 0.0105, 0.011, 0.0115, 0.012, 0.0125, 0.013, 0.0135,
           0.014, 0.0145, 0.015, 0.0155, 0.016, 0.0165, 0.017, 0.0175, 0.018, 0.0185, 0.019, 0.0195]
  fedavg:
    algorithm: fedavg
    tune: {lr: [3e-5, 1e-4, 2e-4, 3e-4, 1e-3, 2e-3, 3e-3, 1e-2], local_steps: [1, 5, 20]}
  scaffold: &scaffold                  # one random contact a round
    algorithm: scaffold
    tune: {lr: [5e-5, 1e-4, 2e-4, 4e-4, 8e-4, 1.5e-3, 3e-3, 5e-3, 7e-3, 1e-2, 1.4e-2, 1.8e-2], option: [I, II]}
  scaffold-paper:                      # a full start, then a random and an arbitrary contact a round
    <<: *scaffold
    charge: paper
  scaffnew:
    algorithm: scaffnew
    tune: {lr: [2e-3, 4e-3, 7e-3, 1e-2, 1.4e-2, 1.8e-2], probability: [0.05, 0.1, 0.2, 0.4]}
  feddyn:
    algorithm: feddyn
    tune: {prox: [20, 50, 100, 150, 250, 500], lr: [3e-4, 1e-3, 3e-3, 6e-3]}
  saber-full:
    algorithm: saber
    tune: {prox: [0, 1, 3, 10, 30, 100], lr: [1e-3, 3e-3, 1e-2, 1.6e-2]}
  saber-partial:
    algorithm: saber
    variant: partial
    tune: {prox: [10, 30, 100, 300, 1000, 2000], lr: [1e-4, 3e-4, 1e-3, 3e-3]}
  rg-svrg: &icgm
    algorithm: icgm
    estimator: rg_svrg
    local_steps: {kind: geometric, mean: 20}
    tune: {prox: [0, 3, 10, 30], smoothness: [60, 100], beta: [0.1, 0.3, 0.9]}
  rg-saga:
    <<: *icgm
    estimator: rg_saga
  rg-saga-untuned:                     # it measures what it needs, and pays for that
    algorithm: icgm
    local_steps: geometric

tune: {trials: 24, seeds: 2, criterion: grad_norm}
stop: {cost: 200}
target: {grad_norm: 10}                # about a thousandth of its first value
evaluate: {metrics: [objective, grad_norm]}
