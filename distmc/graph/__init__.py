"""The bipartite rating graph in CSR form."""
