# The UCI Heart Disease data of four hospitals, as one CSV; docs/hospitals.md says where to get it.
# Name your copy with --set problem.data.path=FILE
description: Four hospitals with gaps in their records, judged by AUROC at each site (give the CSV's path)
seeds: 10

problem:
  data: {kind: csv, path: ../data/heart_disease_uci.csv, client: dataset, label: num, positive: [1, 2, 3, 4],
         ignore: id, categorical: [sex, cp, fbs, restecg, exang, slope, thal], impute: median, standardize: true}
  test_fraction: 0.25
  validation_fraction: 0.15
  metrics: [auroc]

fleet: {compute: 2ms/step, download: 100Mbit/s, upload: 20Mbit/s, latency: 40ms}

defaults:
  local_epochs: 1
  batch_size: 16
  tune: {lr: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]}
methods:
  fedavg: {}
  own_intercept: {personal: bias}  # each site keeps the intercept, which follows its share of ill patients
  centralised: {}
  local_only: {}

tune: {criterion: validation_auroc}
stop: {rounds: 30}
evaluate: {metrics: [test_auroc, test_loss]}
