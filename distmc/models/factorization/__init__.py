"""Inference code shared by the ordinal factor models."""
