description: Uploads share the server's link, so a larger cohort makes every round slower

clients: 100
seeds: 6

problem:
  data: digits
  partition: {kind: dirichlet, alpha: 0.3}

payload: 10MB

fleet:
  compute: {kind: lognormal, median: 3s, sigma: 0.3}
  download: 100Mbit/s
  upload: {kind: lognormal, median: 30Mbit/s, sigma: 0.4}

# Each is shared max-min fairly, and divided anew whenever a transfer starts or ends.
server: {ingress: 100Mbit/s, egress: 1Gbit/s}

defaults: {local_steps: 10, batch_size: 16, lr: 0.1}

methods:
  cohort 5: {cohort: 5}
  cohort 40: {cohort: 40}
  cohort 40, 4 bits: {cohort: 40, compression: {kind: quantize, bits: 4}}

stop: {time: 45min}
target: {train_loss: 0.8}
