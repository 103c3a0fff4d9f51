# PMF (Salakhutdinov and Mnih, 2007): matrix factorization with the squared error.
model:
  name: pmf
  penalty: 6.83
  rank: 16
training:
  epochs: 30
  patience: 30
  batch_size: 2048
  learning_rate: 0.02
  schedule: one-cycle
