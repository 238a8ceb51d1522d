"""Tests of finding a store by path or name."""

import shutil
from pathlib import Path

import pytest

from pipeline.locate import open_full_store
from pipeline.utils.errors import FewshardError


def test_open_store_finds_the_only_store_or_one_by_name(store):
    with pytest.raises(FewshardError, match="no store under"):
        open_full_store()
    shutil.copytree(store.path, "stores/a")
    for location in (None, "a", "stores/a"):
        assert open_full_store(location).path == Path("stores/a")
    shutil.copytree(store.path, "stores/b")
    with pytest.raises(FewshardError, match="stores/a, stores/b"):
        open_full_store()
    with pytest.raises(FewshardError, match="c is not a store"):
        open_full_store("c")
