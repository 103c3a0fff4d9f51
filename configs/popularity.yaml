# Ranks items by their rating count; the biases predict ratings.
model:
  name: popularity
training:
  epochs: 1
