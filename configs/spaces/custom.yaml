settings:
  training.sweep_decay: [0.03, 0.1, 0.3, 1]
  training.learning_rate: {low: 0.001, high: 0.015, log: true}
