settings:
  model.penalty: {low: 8, high: 50, log: true}
  model.rank: [16, 32, 64]
  training.learning_rate: {low: 0.005, high: 0.05, log: true}
