# Get the file from https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/mushrooms
# and name your copy with --set problem.data.path=FILE
description: Binary logistic regression on LIBSVM's mushrooms (give the file's path)

clients: 20
seeds: 10

problem:
  data: {kind: libsvm, path: ../data/libsvm/mushrooms}
  partition: contiguous          # the file's order makes the clients unlike each other
  test_fraction: 0.2
  model: binary_logistic
  l2: 1e-4

fleet:
  compute: {kind: lognormal, median: 10ms/step, sigma: 0.5}
  latency: 50ms

methods:
  fedavg: {cohort: 5, local_steps: 20, batch_size: 32, lr: 0.5}

stop: {rounds: 200}
target: {test_accuracy: 0.99}
