# DMF (Xue et al., 2017): the cosine similarity of two towers on the rating matrix.
model:
  name: dmf
  dropout: 0.3
training:
  epochs: 15
  patience: 15
  batch_size: 2048
  learning_rate: 0.00419
  schedule: one-cycle
  weight_decay: 1.65
