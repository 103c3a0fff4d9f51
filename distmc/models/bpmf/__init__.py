"""Bayesian matrix factorization for ordinal ratings, fitted by Gibbs sampling."""
