"""Read and write tabular data."""
