# An ensemble of linear MMMFs (DeCoste, 2006).
model:
  name: e-mmmf
  penalty: 6.83
  rank: 16
  left_out: 0.0
training:
  epochs: 30
  patience: 30
  batch_size: 2048
  learning_rate: 0.02
  schedule: one-cycle
