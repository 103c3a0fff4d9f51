# EASE (Steck, 2019): closed-form ranking. Validation selects the penalty.
# The biases predict ratings.
model:
  name: ease
training:
  epochs: 1
