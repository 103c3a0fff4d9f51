# KGMC: IGMC with edges between users and items whose reviews share keywords, by TF-IDF.
model:
  name: kgmc
  smoothing: 0.000841
  edge_dropout: 0.1
  dropout: 0.5
  keywords: 5
  shared: 2
sampling:
  neighbours: 100
  passes: 4
training:
  epochs: 12
  patience: 12
  epoch_examples: 2000000
  batch_size: 64
  learning_rate: 0.000749
  schedule: one-cycle
