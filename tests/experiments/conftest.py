"""Fixtures for the tests of `compare` and `report`."""

import pytest

import fewshard
from tests.helpers.examples import write_photos


@pytest.fixture
def injection_names():
    """Class names that HTML, a spreadsheet or a template would interpret if they were not escaped."""
    return ["<script>alert(1)<script>", "=1+1", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }}"]


@pytest.fixture
def injection_store(injection_names):
    """The only store under stores/. Its test classes have `injection_names`."""
    for split, names in {"train": "abcde", "val": "fghi", "test": injection_names}.items():
        write_photos(f"images/{split}", dict.fromkeys(names, 8), seed=len(split))
    return fewshard.prepare("folder", "images", size=24)
