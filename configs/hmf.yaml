# HMF (Kumar et al., 2017): one binary matrix factorization per threshold.
model:
  name: hmf
  penalty: 6.19
  rank: 32
training:
  epochs: 30
  patience: 30
  batch_size: 2048
  learning_rate: 0.0129
  schedule: one-cycle
