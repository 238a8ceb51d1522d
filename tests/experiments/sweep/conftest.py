"""Fixtures for the tests of `sweep`."""

import pytest

from fsl_train.training.step import TrainStep
from tests.helpers.sweeps import run_sweep as run_sweep


@pytest.fixture
def learning_rates(monkeypatch):
    """A list that receives the learning rate of every optimiser step."""
    rates = []
    take_step = TrainStep.__call__

    def record_step(self, batch, lr):
        rates.append(lr)
        return take_step(self, batch, lr)

    monkeypatch.setattr(TrainStep, "__call__", record_step)
    return rates
