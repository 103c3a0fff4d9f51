settings:
  model.penalty: {low: 6, high: 30, log: true}
  model.rank: [16, 32, 64]
  training.learning_rate: {low: 0.005, high: 0.05, log: true}
