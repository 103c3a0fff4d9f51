# Settings for a custom PyG module. `--config my_models:Net` sets model.module.
model:
  name: custom
sampling:
  neighbours: 24
  passes: 8
  enough: 400000
  budget_gib: 4
  negatives: 1
  untimed: 0.2
  ahead: 0.15
training:
  epochs: 8
  patience: 8
  epoch_examples: 150000
  batch_size: 256
  learning_rate: 0.005
  schedule: one-cycle
  sweep_decay: 0.1
  min_passes: 2
  grow_with_workers: true
  min_steps: 1000
