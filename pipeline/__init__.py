"""Converts image files to stores. This package handles datasets and file formats, and never imports torch."""
