# The default preset: MCCL with features, timestamps, a rating distribution and a ranking score.
model:
  name: mccl
  width: 32
  head_width: 64
  attention_layers: 1
  encoder_layers: 1
sampling:
  neighbours: 24
  passes: 8
  enough: 400000
  budget_gib: 4
  untimed: 0.2
  ahead: 0.15
training:
  epochs: 8
  patience: 8
  tolerance: 0.002  # a smaller advantage of an earlier epoch is noise, and it is less calibrated
  epoch_examples: 150000
  batch_size: 256
  learning_rate: 0.005
  schedule: one-cycle
  sweep_decay: 0.1
  min_passes: 2
  grow_with_workers: true
  min_steps: 1000
