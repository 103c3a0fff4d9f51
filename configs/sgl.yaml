# SGL (Wu et al., 2021): ranking with contrastive edge-dropout views. The biases predict ratings.
model:
  name: sgl
  contrast: 0.0134
  layers: 3
  edge_dropout: 0.3
  temperature: 0.5
training:
  epochs: 40
  patience: 10
  monitor: ndcg
  batch_size: 1024
  learning_rate: 0.00344
  l2: 1.0e-06
