"""Ratings as integer indices: splits, vocabularies and the rating scale."""
