"""Prepared datasets, their shards, and the batches that are read from them."""
