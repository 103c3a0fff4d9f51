"""GPU kernels for the ops over edges, for which PyTorch would materialize one row per edge.

They read the edge count from device memory and skip the padding beyond it, so a launch captured in
a CUDA graph handles every batch of the same padded shape. Sums use atomics, so their rounding is
nondeterministic.
"""
