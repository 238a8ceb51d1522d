"""Validation of miniImageNet's pickle and parquet files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from pipeline.prepare import prepare
from pipeline.sources.miniimagenet import SPLIT_BY_WNID
from pipeline.utils.errors import FewshardError
from tests.helpers.layouts import write_miniimagenet, write_parquet_files


def test_prepare_rejects_mislabelled_or_truncated_parquet_file():
    unsorted_wnids = list(SPLIT_BY_WNID)
    source = write_parquet_files(write_miniimagenet(Path("mini")), Path("hub"), unsorted_wnids)
    with pytest.raises(FewshardError, match="is labelled"):
        prepare("miniimagenet", [source])
    Path("truncated.parquet").write_bytes(next(source.glob("*/train*")).read_bytes()[:-9])
    with pytest.raises(FewshardError, match="not a valid parquet file"):
        prepare("miniimagenet", [Path("truncated.parquet")])


@pytest.mark.parametrize(
    ("images", "rows_by_class", "message"),
    [
        (np.full((1, 4, 4, 3), 0.5), {"n01532829": [0]}, "0 to 255"),
        (np.full((1, 3, 4, 4), 9), {"n01532829": [0]}, "not RGB"),
        (np.full((1, 4, 4, 3), 9), {"n00000000": [0]}, "n00000000"),
        (np.full((1, 4, 4, 3), 9), {"n01532829": [1]}, "not a miniImageNet cache"),
        (np.full((1, 40, 40, 3), 9, "u1"), {"n01532829": [0] * 9}, "more images than it contains"),
        (np.full((601, 4, 4, 3), 9), {"n01532829": list(range(601))}, "has 601 images"),
    ],
)
def test_prepare_rejects_invalid_pickle_content(images, rows_by_class, message):
    Path("other.pkl").write_bytes(pickle.dumps({"image_data": images, "class_dict": rows_by_class}))
    with pytest.raises(FewshardError, match=message):
        prepare("miniimagenet", [Path("other.pkl")])
