settings:
  training.learning_rate: {low: 0.001, high: 0.02, log: true}
  model.contrast: {low: 0.005, high: 0.5, log: true}
  model.layers: [2, 3]
  model.jitter: [0.05, 0.1, 0.2]
