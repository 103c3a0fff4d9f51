# The paper's ranges for the three loss weights, plus dropout and a weight decay around its 0.09.
settings:
  model.alpha: [0.001, 0.0045, 0.01]
  model.beta: {low: 0.0001, high: 0.01, log: true}
  model.contrast: {low: 0.0001, high: 0.003, log: true}
  model.dropout: [0, 0.1, 0.2, 0.3]
  training.weight_decay: [0.01, 0.03, 0.09, 0.3]
