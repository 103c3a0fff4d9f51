# Bayesian ordinal matrix factorization with implicit feedback and time effects.
# An epoch is ten Gibbs iterations.
model:
  name: bpmf
training:
  epochs: 20
  patience: 20
