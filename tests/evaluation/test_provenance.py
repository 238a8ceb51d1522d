"""Finding a checkpoint's store."""

import shutil
from pathlib import Path

import pytest

import fewshard
from pipeline.utils.errors import FewshardError
from tests.helpers.stores import make_store


def test_moved_store_is_found_by_fingerprint(tmp_path):
    checkpoint = fewshard.train(make_store(tmp_path / "old"), steps=1).checkpoint
    shutil.move("old", "moved")
    make_store(tmp_path / "old", seed=1)
    with pytest.raises(FewshardError, match="--store"):
        fewshard.evaluate(checkpoint)
    Path("stores").mkdir()
    shutil.move("moved", "stores/new")
    assert fewshard.evaluate(checkpoint, episodes=2).store == str(Path("stores/new").resolve())
