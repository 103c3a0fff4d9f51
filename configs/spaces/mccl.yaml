settings:
  model.dropout: [0, 0.05, 0.1, 0.2]
  training.sweep_decay: [0.03, 0.1, 0.3, 1]
  training.learning_rate: {low: 0.002, high: 0.015, log: true}
  model.alpha: {low: 0.0001, high: 0.1, log: true}
  model.beta: {low: 0.0001, high: 0.01, log: true}
  model.contrast: {low: 0.0001, high: 0.03, log: true}
