"""Tests of select_loader."""

import subprocess
import sys
from pathlib import Path

import pytest

import fewshard
from episodes.loaders import select_loader
from pipeline.utils.errors import FewshardError
from tests.helpers.loaders import CPU, FULL_AUGMENT, NO_AUGMENT, SOURCE_CROP
from tests.helpers.stores import GREY, RGB


def test_auto_selects_zarr_if_only_normalization_differs(store):
    assert select_loader("auto", store, RGB.replace(mean=(0, 0, 0)), FULL_AUGMENT, CPU) == "zarr"


@pytest.mark.parametrize(
    ("preprocessing", "augment", "message"),
    [(RGB, SOURCE_CROP, "source images"), (GREY, NO_AUGMENT, "24 px grey.*24 px RGB")],
    ids=["source crop", "other preprocessing"],
)
def test_auto_selects_webdataset_if_zarr_is_incompatible(store, preprocessing, augment, message):
    assert select_loader("auto", store, preprocessing, augment, CPU) == "webdataset"
    with pytest.raises(FewshardError, match=message):
        select_loader("zarr", store, preprocessing, augment, CPU)


def test_unknown_loader_error_lists_choices(store):
    with pytest.raises(FewshardError, match="auto, zarr, webdataset, dali"):
        select_loader("ffcv", store, RGB, NO_AUGMENT, CPU)


def test_missing_dali_error_names_install_command(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(FewshardError, match=r'pip install "\.\[dali\]"'):
        select_loader("dali", store, RGB, NO_AUGMENT, CPU)


def test_sampler_and_loader_selection_import_neither_torch_nor_dali():
    code = "import sys, episodes.loaders, episodes.sampler; assert not {'torch', 'nvidia.dali'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(fewshard.__file__).parent, check=True)
