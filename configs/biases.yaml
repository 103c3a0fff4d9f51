# The mean rating plus user and item biases.
model:
  name: biases
training:
  epochs: 1
