settings:
  model.penalty: {low: 4, high: 60, log: true}
  model.rank: [8, 16, 32]
  model.dropout: [0, 0.2, 0.4]
  training.learning_rate: {low: 0.002, high: 0.02, log: true}
