# NCF (He et al., 2017): NeuMF with the squared error.
model:
  name: ncf
  penalty: 11.3
  rank: 32
  dropout: 0.2
training:
  epochs: 30
  patience: 30
  batch_size: 2048
  learning_rate: 0.00516
  schedule: one-cycle
  weight_decay: 0.1
