"""Saving and loading trained models, and computing their predictions and recommendations."""
