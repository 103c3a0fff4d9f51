settings:
  model.penalty: {low: 6, high: 30, log: true}
  model.left_out: [0, 0.1, 0.3]
  training.learning_rate: {low: 0.005, high: 0.05, log: true}
