# Each method changes one thing in `base`. For other prices, `results.reprice` needs no further runs.
description: What each of I-CGM's parameters and parts is worth, on similar quadratics

clients: 100
seeds: 10

problem:
  data: {kind: quadratic, flat: 0}
  penalty: log_sum
  dtype: float64

costs: {arbitrary: 1, random: 1, capacity: 10}

defaults:
  algorithm: icgm
  estimator: rg_saga
  smoothness: 100
  prox: 5
  beta: 0.1
  local_steps: {kind: geometric, mean: 20}

methods:
  base: {}
  prox 0: {prox: 0}
  prox 50: {prox: 50}
  prox 500: {prox: 500}
  beta 0 (SARAH): {beta: 0}
  beta 0.01: {beta: 0.01}
  beta 0.3: {beta: 0.3}
  beta 1: {beta: 1}
  p 0.5: {local_steps: {kind: geometric, mean: 2}}
  p 0.2: {local_steps: {kind: geometric, mean: 5}}
  p 0.01: {local_steps: {kind: geometric, mean: 100}}
  20 constant steps: {local_steps: 20}
  cheap start: {start: cheap}
  SAGA: {estimator: saga}
  SVRG: {estimator: svrg}
  STORM: {estimator: storm}
  exact: {estimator: exact}
  theorem: {parameters: theorem, prox: null, beta: null, local_steps: geometric}

stop: {cost: 200}
target: {grad_norm: 10}
evaluate: {metrics: [grad_norm]}
