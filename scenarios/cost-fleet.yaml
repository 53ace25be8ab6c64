# Every method is tuned twice: once to be cheap, and once to be quick.
description: The cost-aware methods among stragglers and dropouts, ranked by cost and by time
extends: cost-quadratic.yaml

problem:
  data: {dimension: 200}

payload: 1MB                           # as if the model were larger
fleet:
  compute: {kind: lognormal, median: 50ms/step, sigma: 0.7}
  download: {kind: lognormal, median: 20Mbit/s, sigma: 0.5}
  upload: {kind: lognormal, median: 5Mbit/s, sigma: 0.5}
  stragglers: {probability: 0.1, slowdown: 5}
  dropout: {probability: 0.05}

defaults: {delegate: fastest}

sweep:
  tune.criterion: [cost_to_target, time_to_target]
stop: {cost: 400, at_target: true}
target: {grad_norm: 5}                 # about a thousandth of its first value
