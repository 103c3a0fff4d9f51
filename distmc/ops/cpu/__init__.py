"""Numba kernels of the ops, and the SIMD and GEMM primitives that they use."""
