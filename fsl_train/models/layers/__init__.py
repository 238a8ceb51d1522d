"""Layers that several backbones or methods share."""
