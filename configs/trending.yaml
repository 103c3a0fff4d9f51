# Ranks items by their time-decayed rating count before the request; the biases predict ratings.
model:
  name: trending
training:
  epochs: 1
