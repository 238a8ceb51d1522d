"""Reads the classes and splits of a user's own images."""
