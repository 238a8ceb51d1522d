"""The size of validation, and the val split that it needs."""

import pytest

import fewshard
from pipeline.utils.errors import FewshardError
from tests.helpers.stores import make_store


@pytest.mark.parametrize(("settings", "expected_count"), [({}, 20), ({"validation.episodes": 77}, 77)])
def test_short_run_validates_on_min_episodes(store, capsys, settings, expected_count):
    fewshard.train(store, method="protonet", steps=1, settings=settings)
    assert f"Validation: {expected_count} fixed" in capsys.readouterr().err


def test_one_val_class_is_rejected_and_suggested_splits_train(tmp_path):
    with pytest.raises(FewshardError, match=r"Validation needs 2 classes.*train/ and val/"):
        fewshard.train(make_store(tmp_path / "small", {"train": [4] * 2, "val": [4], "test": [4]}), steps=1)
    assert fewshard.train(make_store(tmp_path / "suggested", {"train": [4] * 2, "val": [4] * 2}), steps=1).validation
