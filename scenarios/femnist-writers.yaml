# LEAF (https://github.com/TalwalkarLab/leaf) prepares the data. Name the folder that holds its train/ and test/
# with --set problem.data.path=FOLDER. The guide is docs/personal.md.
description: FEMNIST judged by its worst-served tenth of writers, with a personal layer (give the folder's path)

problem:
  data: {kind: leaf, path: ../data/femnist, standardize: true}
  model: {kind: cnn, channels: [8, 16], hidden: 128}

fleet:
  compute: {kind: lognormal, median: 3ms/sample, sigma: 0.5}
  download: 20Mbit/s
  upload: 5Mbit/s

defaults: {cohort: 10, local_epochs: 2, batch_size: 20, lr: 0.05}
methods:
  fedavg: {}
  own_first_layer: {personal: 0}    # each writer keeps the filters that read the strokes
  own_last_layer: {personal: 9}     # FedPer

stop: {rounds: 80}
target: {test_accuracy_p10: 0.4}
evaluate: {metrics: [test_accuracy, test_loss]}
