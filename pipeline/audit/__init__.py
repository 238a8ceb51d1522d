"""Finds duplicate images during `prepare`."""
