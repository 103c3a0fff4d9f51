"""Baseline models for comparisons."""
