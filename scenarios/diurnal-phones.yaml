description: Phones that train at night, in two time zones, on links that slow in the evening

clients: 200
seeds: 6

problem:
  data: digits
  partition: iid

payload: 20MB                    # time the transfers as if the model were this large

fleet:
  - name: east
    share: 0.7
    <<: &phone
      compute: {kind: lognormal, median: 6s/step, sigma: 0.5}
      download: {kind: diurnal, low: 4Mbit/s, high: 20Mbit/s, peak: 8h}   # slowest at 20:00
      upload: {kind: diurnal, low: 1Mbit/s, high: 5Mbit/s, peak: 8h}
      stragglers: {probability: 0.05, slowdown: 4}
      dropout: {probability: 0.05}
      power: {compute: 3W, download: 1W, upload: 1.5W}
    availability: {kind: diurnal, share: 0.3, peak: 2h}    # going offline kills the job in hand
  - name: west
    share: 0.3
    <<: *phone
    availability: {kind: diurnal, share: 0.3, peak: 10h}

server: {detect_after: 2min}     # how long a dead job goes unnoticed

defaults: {local_steps: 20, batch_size: 16, lr: 0.01}

methods:                         # each keeps at most 13 phones busy
  wait for all: {cohort: 13}
  over-select: {cohort: 10, over_selection: 1.3}
  fedbuff: {algorithm: fedbuff, concurrency: 13, buffer: 10}

stop: {time: 48h}
target: {train_loss: 0.4}
