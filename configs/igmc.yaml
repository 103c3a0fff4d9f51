# IGMC (Zhang and Chen, 2020): R-GCN layers on the enclosing subgraph of each pair.
model:
  name: igmc
  smoothing: 9.93e-05
  edge_dropout: 0.0
  dropout: 0.2
sampling:
  neighbours: 200
  passes: 4
training:
  epochs: 12
  patience: 12
  epoch_examples: 2000000
  batch_size: 64
  learning_rate: 0.000806
  schedule: one-cycle
