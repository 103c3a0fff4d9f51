# Deep MMMF whose user and threshold towers encode the user's history. An example is one history.
model:
  name: deep-mmmf
training:
  epochs: 30
  patience: 30
  epoch_examples: 1000000
  batch_size: 256
  learning_rate: 0.008
  schedule: one-cycle
  weight_decay: 0.05
  min_passes: 2
  grow_with_workers: true
  min_steps: 600
