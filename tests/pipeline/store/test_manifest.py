"""Tests of the manifest's validation."""

import pytest

from pipeline.store import Store
from pipeline.utils.errors import FewshardError
from tests.helpers.stores import rewrite_manifest


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 99}, "Upgrade"), ({"files": {"../secret": {"size": 1, "sha256": ""}}}, "pattern")],
)
def test_newer_version_or_path_outside_the_store_is_rejected(store, changes, message):
    rewrite_manifest(store.path, lambda fields: fields.update(changes))
    with pytest.raises(FewshardError, match=message):
        Store(store.path)


@pytest.mark.parametrize(
    "modify_fields",
    [
        lambda fields: fields["splits"].pop("val"),
        lambda fields: fields["splits"]["val"]["classes"][0].update(images=10**15),
        lambda fields: fields.update(chunk_rows=7),
        lambda fields: fields["splits"]["val"]["shards"][0].update(path="unlisted.tar"),
    ],
)
def test_inconsistent_manifest_is_rejected(store, modify_fields):
    rewrite_manifest(store.path, modify_fields)
    with pytest.raises(FewshardError, match="Cannot use"):
        Store(store.path)


@pytest.mark.parametrize(("dataset", "expected"), [("folder", False), ("cub", True)])
def test_is_benchmark_follows_the_dataset_and_is_not_serialized(store, dataset, expected):
    rewrite_manifest(store.path, lambda fields: fields["source"].update(dataset=dataset))
    store = Store(store.path)
    assert store.is_benchmark is expected
    assert "is_benchmark" not in store.manifest.source.to_dict()
