"""CUB-200-2011's class splits, image list and bounding boxes."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.prepare import prepare
from pipeline.sources.cub import Cub, get_split
from pipeline.utils.errors import FewshardError
from tests.helpers import layouts
from tests.helpers.layouts import get_class_names, read_published_split, read_zarr_pixels, write_archive

CLASS_IDS = range(1, 201)


@pytest.fixture
def source():
    return layouts.write_cub(Path("CUB_200_2011"))


@pytest.mark.parametrize(
    ("rule", "val_ids", "test_ids"), [("feat", ["001", "002", "004"], []), ("learn2learn", [], ["008"])]
)
def test_class_split_option_selects_rule(source, rule, val_ids, test_ids):
    store = prepare("cub", [source], class_split=rule)
    class_names = get_class_names(store)
    assert [name[:3] for name in class_names["val"]] == val_ids
    assert [name[:3] for name in class_names["test"]] == test_ids
    assert store.get_variant()["class_split"] == rule


def test_partial_copy_is_split_by_class_id_and_reported(source, capsys):
    store = prepare("cub", [source])
    assert get_class_names(store) == {
        "train": ["001.Albatross", "003.Ani"],
        "val": ["002.Auklet"],
        "test": ["004.Blackbird", "008.Bunting"],
    }
    assert store.get_variant()["partial"] == "5 of 200 classes, 10 of 11,788 images"
    assert "This copy is partial" in capsys.readouterr().err
    assert np.ptp(read_zarr_pixels(store)[0], axis=-1).max() == 0  # the greyscale image


def test_extra_files_are_excluded_with_or_without_image_list(source):
    store_without_list = prepare("cub", [source / "images"], Path("no-list"))
    layouts.save_image(layouts.generate_photo("unlisted"), source / "images/003.Ani/unlisted.jpg")
    (source / "images/003.Ani/._Ani_0.jpg").write_bytes(b"resource fork")
    store = prepare("cub", [write_archive(source, Path("CUB_200_2011.tgz"))])
    assert store.fingerprint == store_without_list.fingerprint
    assert store.class_sizes.tolist() == [2] * 5


def test_box_crop_uses_and_requires_bounding_boxes(source):
    store = prepare("cub", [source], crop="box", size=32)
    crop = Image.open(source / "images/001.Albatross/Albatross_1.jpg").crop((10, 5, 50, 35))
    np.testing.assert_array_equal(read_zarr_pixels(store)[1], crop.resize((32, 32), Image.Resampling.LANCZOS))
    assert store.source_sizes.tolist() == [[40, 30]] * 9 + [[20, 20]]
    assert store.get_variant()["crop"] == "box"
    with pytest.raises(FewshardError, match=r"bounding_boxes\.txt"):
        prepare("cub", [source / "images"], Path("other"), crop="box")


@pytest.mark.parametrize(
    ("rule", "expected_counts"),
    [("closerlook", [100, 50, 50]), ("feat", [100, 50, 50]), ("learn2learn", [140, 30, 30])],
)
def test_split_has_published_class_counts(rule, expected_counts):
    counts = Counter(get_split(class_id, rule) for class_id in CLASS_IDS)
    assert [counts[split] for split in ("train", "val", "test")] == expected_counts


@pytest.mark.real_data
@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_split_matches_published_list(real_data, split):
    published_splits = json.loads(read_published_split(real_data, "cub_class_splits.json"))
    for rule in Cub.class_splits:
        expected = sorted(int(name[:3]) for name in published_splits[rule][split])
        assert [class_id for class_id in CLASS_IDS if get_split(class_id, rule) == split] == expected


@pytest.mark.real_data
def test_prepare_crops_real_images_to_boxes(real_data):
    store = prepare("cub", [real_data / "cub-first-50-classes.tgz"], crop="box")
    assert [len(names) for names in get_class_names(store).values()] == [25, 13, 12]
    assert store.class_sizes.sum() == 2889
