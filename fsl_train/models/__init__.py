"""Backbones, methods, and the model that joins them."""
