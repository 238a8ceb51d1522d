"""Fixtures of the inference tests."""

from tests.helpers.examples import train_checkpoint as train_checkpoint
