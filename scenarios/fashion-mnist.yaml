# The data downloads once. To read a folder that already holds it: --set problem.data.path=FOLDER
description: A CNN on Fashion-MNIST, with FedAvg and server momentum

clients: 100

problem:
  data: {kind: fashion_mnist}
  partition: {kind: dirichlet, alpha: 0.5}
  model: {kind: cnn, channels: [8, 16], hidden: 128}

fleet:
  compute: {kind: lognormal, median: 3ms/sample, sigma: 0.5}
  download: 20Mbit/s
  upload: 5Mbit/s

defaults: {cohort: 10, local_steps: 20, batch_size: 20, lr: 0.05}

methods:
  fedavg: {}
  fedavgm: {server_optimizer: {kind: momentum, momentum: 0.7}}

evaluate: {metrics: [test_loss, test_accuracy]}
stop: {rounds: 60}
target: {test_accuracy: 0.75}
