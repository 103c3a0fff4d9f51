"""Samplers of enclosing subgraphs."""
