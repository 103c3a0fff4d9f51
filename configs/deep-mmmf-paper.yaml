# Deep MMMF as published (Scientific Reports), with the paper's MovieLens settings.
model:
  name: deep-mmmf-paper
  tower: [100, 256, 128, 100]
  threshold_tower: [32, 16]
  dropout: 0.2
training:
  epochs: 60
  patience: 25  # the validation error plateaus for about twenty epochs, then decreases again
  monitor: nmae
  batch_size: 512
  learning_rate: 0.001
  l2: 1.0e-6
