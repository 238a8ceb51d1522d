"""Classifies a user's images from a few labelled examples: the classifier, and the commands that are built on it."""
