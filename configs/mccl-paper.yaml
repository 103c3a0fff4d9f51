# MCCL as published (arXiv 2506.10658). docs/mccl.md lists how its ambiguities are resolved.
model:
  name: mccl-paper
  views: both  # or the ablations: denoising, vgae
  width: 64
  attention_layers: 3
  encoder_layers: 3
  alpha: 0.001
  beta: 0.001
  contrast: 0.001
  temperature: 0.5
sampling:
  neighbours: 100
training:
  epochs: 30
  patience: 5
  monitor: rmse
  epoch_examples: 2000000
  batch_size: 128
  learning_rate: 0.001
  weight_decay: 0.09
