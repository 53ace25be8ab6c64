# MNIST downloads once. To read a folder that already holds it: --set problem.data.path=FOLDER
description: Softmax regression on MNIST, over 100 non-IID clients

clients: 100
seeds: 4

problem:
  data: {kind: mnist}
  partition: {kind: dirichlet, alpha: 0.3}
  model: logistic
  l2: 1e-4

fleet:
  compute: {kind: lognormal, median: 20ms/step, sigma: 0.5}
  download: 20Mbit/s
  upload: {kind: lognormal, median: 5Mbit/s, sigma: 0.5}

methods:
  fedavg: {cohort: 10, local_steps: 50, batch_size: 24, lr: {kind: inverse, initial: 0.1, decay: 0.02}}

stop: {rounds: 200}
target: {test_accuracy: 0.9}
