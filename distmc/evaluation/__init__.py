"""Rating and ranking metrics, diagnostics and significance tests."""
