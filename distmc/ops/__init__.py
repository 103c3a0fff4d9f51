"""Differentiable ops, each with a PyTorch implementation and with Numba kernels in `cpu`.

Ops over edges also have GPU kernels in `triton`. `backend` selects among them.

Shape suffixes: G subgraphs, N nodes, E edges, R rating levels, S aggregation rows, D input width,
H output width, K concatenated width, B examples, T thresholds.
"""
