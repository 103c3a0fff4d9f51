# Linear MMMF (Rennie and Srebro, 2005): factors and thresholds with the smooth hinge loss.
model:
  name: mmmf
  penalty: 9.28
  rank: 16
training:
  epochs: 30
  patience: 30
  batch_size: 2048
  learning_rate: 0.02
  schedule: one-cycle
