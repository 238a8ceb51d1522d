"""Applies sampled augmentation parameters to batches."""
