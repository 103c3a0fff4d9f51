settings:
  training.weight_decay: {low: 0.01, high: 3, log: true}
  model.dropout: [0, 0.1, 0.3]
  training.learning_rate: {low: 0.002, high: 0.02, log: true}
