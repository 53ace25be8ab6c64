# The traces are not shipped. docs/traces.md says where to get them; name your copies with
#   --set fleet.download.path=... --set fleet.upload.path=... --set fleet.availability.path=.../state_traces.json
description: Measured 4G and 3G links and phone charging times (give the files' paths)

clients: 400
seeds: 6

problem:
  data: digits
  partition: iid

payload: 5MB

fleet:
  compute: {kind: lognormal, median: 1s/step, sigma: 0.5}
  download: {kind: trace, format: belgium, path: ../data/belgium-4g}
  upload: {kind: trace, format: hsdpa, path: ../data/norway-hsdpa}
  availability: {kind: trace, format: flash, path: ../data/flash/charging_intervals.json, offset: 20h, merge_gaps: 1min}

server: {detect_after: 1min}

defaults: {local_steps: 20, batch_size: 16, lr: 0.01}

methods:
  synchronous: {cohort: 10}
  deadline: {cohort: 10, deadline: {kind: quantile, quantile: 0.8}}
  fedbuff: {algorithm: fedbuff, concurrency: 10, buffer: 10}

stop: {time: 12h}
target: {train_loss: 0.8}
