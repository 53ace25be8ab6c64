# 44 samples of 7,129 features: each client holds four or five, so the clients are far from similar.
description: I-CGM and its baselines on the duke data, one client to a contact
extends: cost-mushrooms.yaml

problem:
  # From https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/
  data: {kind: libsvm, path: ../data/libsvm/duke.bz2}

methods:
  gd:
    tune:
      lr: [0.005, 0.007, 0.01, 0.012, 0.015, 0.018, 0.02, 0.023, 0.026, 0.03, 0.035, 0.04,
           0.05, 0.06, 0.08, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 1, 2]
  fedavg:
    tune: {lr: [1e-4, 3e-4, 1e-3, 2e-3, 3e-3, 5e-3, 0.01, 0.03], local_steps: [1, 3, 10]}
  scaffold: &scaffold
    tune: {lr: [3e-4, 5e-4, 1e-3, 2e-3, 3e-3, 5e-3, 7e-3, 0.01, 0.02, 0.03, 0.05, 0.1], option: [I, II]}
  scaffold-paper: *scaffold
  scaffnew:
    tune: {lr: [1e-3, 2e-3, 3e-3, 5e-3, 0.01, 0.03], probability: [0.03, 0.06, 0.1, 0.3]}
  feddyn:
    tune: {prox: [1, 3, 5, 10, 20, 50], lr: [3e-3, 0.01, 0.02, 0.04]}
  saber-full:
    tune: {prox: [0, 10, 100, 300], lr: [1e-4, 2e-4, 3e-4, 5e-4, 1e-3, 3e-3]}
  saber-partial:
    tune: {prox: [0, 100, 300, 1000], lr: [1e-5, 3e-5, 5e-5, 1e-4, 2e-4, 5e-4]}
  rg-svrg: &icgm
    tune: {prox: [10, 30, 100, 300], smoothness: [100, 500], beta: [0.1, 0.3, 0.9]}
  rg-saga: *icgm

stop: {cost: 500}
target: {grad_norm: 0.1}               # about a hundredth of its first value
