"""Evaluates a model on episodes, and checks and formats the results."""
