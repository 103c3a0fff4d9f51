# SimGCL (Yu et al., 2022): ranking with contrastive embedding noise. The biases predict ratings.
model:
  name: simgcl
  contrast: 0.0134
  layers: 3
  jitter: 0.2
training:
  epochs: 40
  patience: 10
  monitor: ndcg
  batch_size: 1024
  learning_rate: 0.00344
  l2: 1.0e-06
