"""Devices, processes and memory. Knows no model."""
