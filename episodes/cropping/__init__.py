"""Cuts and resizes crops of decoded source images, a batch at a time."""
