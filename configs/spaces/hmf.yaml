settings:
  model.penalty: {low: 3, high: 20, log: true}
  model.rank: [8, 16, 32]
  training.learning_rate: {low: 0.005, high: 0.05, log: true}
