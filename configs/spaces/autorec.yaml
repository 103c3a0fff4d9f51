settings:
  training.l2: {low: 5.0e-5, high: 3.0e-3, log: true}
  model.asked: [0.2, 0.3, 0.5]
  training.learning_rate: {low: 0.002, high: 0.02, log: true}
