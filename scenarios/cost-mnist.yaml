# Each method is tuned first, on 12 settings.
description: I-CGM with minibatches and damping against FedAvg and SCAFFOLD, for a small network on MNIST

clients: 50
seeds: 5

problem:
  data: {kind: mnist, samples: 5000}   # downloads once, or takes a `path`
  partition: {kind: dirichlet, alpha: 0.5}
  model: {kind: mlp, hidden: [32]}

costs: {arbitrary: 1, random: 1, capacity: 5}

defaults: {cohort: 5, batch_size: 32, local_steps: 10}

methods:
  fedavg:
    algorithm: fedavg
    tune: &rates {lr: [0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7]}
  scaffold: {algorithm: scaffold, tune: *rates}
  scaffold-paper: {algorithm: scaffold, charge: paper, tune: *rates}
  rg-saga: &icgm
    algorithm: icgm
    local_steps: {kind: geometric, mean: 10}
    prox: 0.5
    tune: {smoothness: [5, 10, 20, 40], beta: [0.1, 0.3, 0.9]}
  rg-saga-damped:
    <<: *icgm
    beta: 0.3
    tune: {smoothness: [3, 5, 10, 20], damping: [0.5, 0.8, 0.95]}
  rg-saga-untuned: {algorithm: icgm, local_steps: geometric, batch_size: full}

tune: {trials: 12, seeds: 1, criterion: train_loss}
stop: {cost: 300}
target: {test_accuracy: 0.88}
evaluate: {every: 15 cost, metrics: [train_loss, test_accuracy]}
