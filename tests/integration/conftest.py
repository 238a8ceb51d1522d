"""The shared fixtures that the integration tests use."""

from tests.helpers.distributed import build_train_arguments as build_train_arguments
from tests.helpers.examples import train_checkpoint as train_checkpoint
from tests.helpers.sweeps import run_sweep as run_sweep
