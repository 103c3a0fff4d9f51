"""HTML reports, plots, tables and TensorBoard logs, rendered from the files of a run."""
