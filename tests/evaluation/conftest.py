"""Fixtures of the evaluation tests."""

import pytest

import fewshard


@pytest.fixture(scope="session")
def checkpoint(store, tmp_path_factory):
    """Return the path of a ProtoNet checkpoint that was trained on `store`."""
    return fewshard.train(store, method="protonet", steps=10, out=tmp_path_factory.mktemp("run")).checkpoint
