# LEAF (https://github.com/TalwalkarLab/leaf) prepares the data. Name the folder that holds its train/ and test/
# with --set problem.data.path=FOLDER
description: A CNN on FEMNIST, with a client for each writer (give the folder's path)

problem:                         # the data names its clients, so `clients` can be left out
  data: {kind: leaf, path: ../data/femnist, standardize: true}
  model: {kind: cnn, channels: [8, 16], hidden: 128}

fleet:
  compute: {kind: lognormal, median: 3ms/sample, sigma: 0.5}
  download: 20Mbit/s
  upload: 5Mbit/s

methods:
  fedavg: {cohort: 10, local_epochs: 2, batch_size: 20, lr: 0.05}

stop: {rounds: 80}
target: {test_accuracy: 0.6}
