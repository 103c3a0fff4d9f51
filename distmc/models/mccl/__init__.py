"""MCCL: matrix completion by contrast between two views of a subgraph (arXiv 2506.10658)."""
