"""Decodes image files into pixels."""
