# Luo et al. (INFOCOM 2022); see docs/adaptive-sampling.md. EMNIST is downloaded once, or give its folder with
# `--set problem.data.path=FOLDER`. For MNIST instead: `--set "problem.data={kind: mnist, samples: 33036}"`.
extends: adaptive-simulation-1.yaml
description: "Luo et al.'s prototype: 40 devices with uniform delays, learning EMNIST's lower-case letters"

clients: 40

problem:
  data: {kind: emnist, classes: 36..61, samples: 33036}
  partition: {kind: classes, per_client: [1, 10]}

fleet:
  compute: {kind: uniform, low: 0.187s, high: 7.159s}

defaults: {cohort: 4}

stop: {time: 20min, at_target: true}
target: {train_loss: 0.5}        # what uniform has on MNIST after about ten minutes; EMNIST may need a higher one
