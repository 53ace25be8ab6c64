# Luo et al. (INFOCOM 2022); see docs/adaptive-sampling.md. MNIST is downloaded once, or give its folder with
# `--set problem.data.path=FOLDER`. It is slow on a CPU: try `--set seeds=2` first.
extends: adaptive-simulation-1.yaml
description: "Luo et al.'s simulation 2: LeNet-5 on MNIST, with exponential delays"

problem:
  data: {kind: mnist, samples: 15129}
  partition: {kind: classes, per_client: [1, 6]}
  model: lenet5                  # from a seeded random start, as it cannot learn from zero

methods:
  adaptive: {sampler: {pilot_rounds: 10}}

stop: {time: 5min, at_target: true}
target: {train_loss: 1}          # uniform's noisy loss settles near this within 50 rounds
evaluate: {every: 2}
