settings:
  training.learning_rate: {low: 0.0005, high: 0.005, log: true}
  model.smoothing: {low: 0.0001, high: 0.01, log: true}
  model.edge_dropout: [0, 0.2, 0.4]
  model.keywords: [2, 5, 10]
  model.shared: [1, 2, 4]
