# The Gibbs sampler infers the regularization. Sparse data uses a low rank regardless of max_rank.
search: grid
settings:
  model.max_rank: [16, 48, 96]
  model.sweeps: [10, 30]
