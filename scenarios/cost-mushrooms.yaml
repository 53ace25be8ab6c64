# The logistic experiment of Jiang, Rodomanov and Stich (2026). Each method is tuned first, on 24 settings.
description: I-CGM and its baselines on the mushrooms data, one client to a contact

clients: 10
seeds: 10

problem:
  # From https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/
  data: {kind: libsvm, path: ../data/libsvm/mushrooms}
  partition: contiguous                # in file order, so the clients differ
  model: binary_logistic
  penalty: {kind: nonconvex, alpha: 0.1}

costs: {arbitrary: 1, random: 1, capacity: 1}

defaults: {cohort: 1, batch_size: full, local_steps: 10}

methods:
  gd:
    algorithm: gd
    tune:
      lr: [0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.8, 2, 2.2, 2.5, 3, 4]
  fedavg:
    algorithm: fedavg
    tune: {lr: [1e-3, 3e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5], local_steps: [1, 3, 10]}
  scaffold: &scaffold                  # one random contact a round
    algorithm: scaffold
    tune: {lr: [5e-3, 0.01, 0.015, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5], option: [I, II]}
  scaffold-paper:                      # a full start, then a random and an arbitrary contact a round
    <<: *scaffold
    charge: paper
  scaffnew:
    algorithm: scaffnew
    tune: {lr: [0.05, 0.1, 0.2, 0.4, 0.7, 1], probability: [0.03, 0.1, 0.2, 0.4]}
  feddyn:
    algorithm: feddyn
    tune: {prox: [0.1, 0.2, 0.5, 1, 2, 5], lr: [0.03, 0.1, 0.3, 0.7]}
  saber-full:
    algorithm: saber
    tune: {prox: [0.1, 0.3, 1, 2, 4, 10], lr: [0.01, 0.03, 0.1, 0.3]}
  saber-partial:
    algorithm: saber
    variant: partial
    tune: {prox: [0, 1, 3, 10, 30, 100], lr: [3e-4, 1e-3, 3e-3, 0.01]}
  rg-svrg: &icgm
    algorithm: icgm
    estimator: rg_svrg
    local_steps: {kind: geometric, mean: 10}
    smoothness: 3
    tune: {prox: [0, 0.1, 0.2, 0.4, 0.8, 2], beta: [0.025, 0.05, 0.1, 0.2]}
  rg-saga:
    <<: *icgm
    estimator: rg_saga
  rg-saga-untuned:                     # it measures what it needs, and pays for that
    algorithm: icgm
    local_steps: geometric

tune: {trials: 24, seeds: 2, criterion: grad_norm}
stop: {cost: 300}
target: {grad_norm: 0.005}             # about a hundredth of its first value
evaluate: {metrics: [objective, grad_norm]}
