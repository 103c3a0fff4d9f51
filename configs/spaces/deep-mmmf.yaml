grace: 0.4  # earlier epochs predict the final result poorly
settings:
  model.dropout: [0, 0.1, 0.2, 0.4]
  training.weight_decay: [0.01, 0.05, 0.15, 0.5]
  training.learning_rate: {low: 0.003, high: 0.02, log: true}
  model.beta: {low: 0.6, high: 2}
  model.asked: {low: 0.15, high: 0.5}
  model.rank: [32, 64, 96]
