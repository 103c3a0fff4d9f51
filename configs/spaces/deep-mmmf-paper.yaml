# The paper's dropout and L2 grid, plus the learning rate and the tower widths.
settings:
  model.dropout: [0, 0.2, 0.3, 0.4, 0.5, 0.6]
  training.l2: [1.0e-6, 1.0e-5, 1.0e-4, 1.0e-3, 1.0e-2]
  training.learning_rate: {low: 0.0003, high: 0.003, log: true}
  model.tower: [[50, 128, 50], [100, 128, 100], [100, 256, 128, 100]]
