"""Kernels that compute node, pair and walk features from the graph."""
