# Needs the extra `huggingface`, and downloads the model (91 MB). docs/pretrained.md shows how to make quotes.jsonl;
# or name your own file, with a `text` and a `label` to each row, with --set problem.data.path=FILE
description: LoRA on a pretrained text model, where only the adapters and the head travel (give the file's path)

clients: 20
problem:
  data: {kind: huggingface, path: ../data/quotes.jsonl, max_length: 32}
  test_fraction: 0.2
  partition: {kind: dirichlet, alpha: 1}
  model: {kind: huggingface, name: sentence-transformers/all-MiniLM-L6-v2, lora: {rank: 4}}

fleet:
  compute: 20GFLOP/s
  download: 20Mbit/s
  upload: 5Mbit/s

methods:
  fedavg: {cohort: 4, local_steps: 4, batch_size: 8, optimizer: adam, lr: 0.005}

evaluate: {every: 4, metrics: [test_loss, test_accuracy]}
stop: {rounds: 12}
target: {test_accuracy: 0.7}
