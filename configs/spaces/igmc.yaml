settings:
  training.learning_rate: {low: 0.0007, high: 0.004, log: true}
  model.smoothing: {low: 1.0e-5, high: 0.003, log: true}
  model.edge_dropout: [0, 0.1, 0.2]
  model.dropout: [0, 0.2, 0.5]
