"""Turns a store into batches: sampling, augmentation and data loaders. It does not depend on any model."""
