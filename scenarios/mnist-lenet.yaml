# MNIST downloads once. To read a folder that already holds it: --set problem.data.path=FOLDER
description: LeNet-5 on MNIST, over 100 non-IID clients

extends: mnist-logistic
seeds: 2
problem: {model: lenet5, l2: 0}
stop: {rounds: 60}
target: {test_accuracy: 0.97}
