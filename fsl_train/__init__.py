"""Batches to models and results: knows no storage format."""
