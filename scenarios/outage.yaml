description: One cell loses its uplink for five minutes, in the middle of transfers

clients: 40
seeds: 6

problem:
  data: digits
  partition: {kind: dirichlet, alpha: 0.5}

payload: 2MB

fleet:
  - name: healthy cell
    count: 30
    compute: {kind: lognormal, median: 2s, sigma: 0.3, per: job}
    download: 20Mbit/s
    upload: 8Mbit/s
  - name: failing cell
    count: 10
    compute: {kind: lognormal, median: 2s, sigma: 0.3, per: job}
    download: 20Mbit/s
    # The whole group shares the event. An upload in progress stalls, and goes on when the link is back.
    upload: {kind: steps, points: [[0s, 8Mbit/s], [30s, 0Mbit/s], [330s, 8Mbit/s]]}

defaults: {local_steps: 10, batch_size: 16, lr: 0.1}

methods:
  wait for all: {cohort: 8}
  deadline: {cohort: 8, deadline: 8s}
  fedbuff: {algorithm: fedbuff, concurrency: 8, buffer: 8}

stop: {time: 15min}
target: {train_loss: 0.5}
