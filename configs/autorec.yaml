# User-based AutoRec (Sedhain et al., 2015). An example is one user's history.
model:
  name: autorec
  asked: 0.3
training:
  epochs: 20
  patience: 20
  epoch_examples: 1000000
  batch_size: 256
  learning_rate: 0.005
  schedule: one-cycle
  l2: 0.0001
