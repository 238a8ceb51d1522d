"""Tests of the duplicates that `prepare` reports and excludes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from pipeline.prepare import prepare
from pipeline.sources import synthetic
from pipeline.store import writer
from tests.helpers import layouts
from tests.helpers.layouts import generate_photo, save_image, write_class_directories

NO_PAIRS = {"within_class": 0, "across_classes": 0, "across_splits": 0}
ONE_PAIR_PER_SCOPE = dict.fromkeys(NO_PAIRS, 1)


@pytest.fixture
def source():
    return write_class_directories(Path("pets"), ["train/cat", "train/dog", "val/eel", "test/fox"], size=(96, 96))


def get_group_paths(store, match_type):
    return [[image.path for image in group.images] for group in store.audit.copies if group.likeness == match_type]


def test_identical_images_are_stored_once_and_reported(source):
    clean_store = prepare("folder", [source], Path("clean"))
    assert not clean_store.audit.copies
    shutil.copy(source / "train/cat/0.png", source / "train/cat/again.png")
    shutil.copy(source / "train/cat/1.png", source / "train/dog/again.png")
    save_image(Image.open(source / "train/cat/2.png"), source / "test/fox/again.bmp")

    deduplicated_store = prepare("folder", [source])
    full_store = prepare("folder", [source], Path("full"), keep_duplicates=True)
    assert deduplicated_store.fingerprint == clean_store.fingerprint
    assert full_store.class_sizes.tolist() == [4, 4, 3, 4]
    for store, excluded_count in ((deduplicated_store, 3), (full_store, 0)):
        assert get_group_paths(store, "identical") == [
            ["pets/train/cat/2.png", "pets/test/fox/again.bmp"],
            ["pets/train/cat/1.png", "pets/train/dog/again.png"],
            ["pets/train/cat/0.png", "pets/train/cat/again.png"],
        ]
        summary = store.audit.summarize()
        assert summary["pairs"] == {"identical": ONE_PAIR_PER_SCOPE, "near": NO_PAIRS}
        assert summary["duplicates_left_out"] == excluded_count


def test_images_that_are_equal_only_after_resizing_are_not_identical(source):
    pixels = np.array(Image.open(source / "train/cat/0.png"))
    pixels[40, 40, 0] ^= 1
    save_image(Image.fromarray(pixels), source / "train/cat/changed.png")
    store = prepare("folder", [source], size=8, keep_duplicates=True)
    assert store.class_sizes[0] == 4
    assert get_group_paths(store, "identical") == []
    assert get_group_paths(store, "near") == [["pets/train/cat/0.png", "pets/train/cat/changed.png"]]


def test_near_duplicates_are_reported_and_excluded(source, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 4 * 84 * 84 * 3)  # so that some rows are read back from disk
    clean_store = prepare("folder", [source], Path("clean"))
    originals = [Image.open(source / f"train/cat/{index}.png") for index in range(3)]
    save_image(originals[0], source / "test/fox/saved.jpg", quality=50)
    save_image(originals[1].resize((61, 70)), source / "train/dog/resized.png")
    save_image(ImageEnhance.Brightness(originals[2]).enhance(0.8), source / "train/cat/darker.png")

    store = prepare("folder", [source])
    assert [paths[1] for paths in get_group_paths(store, "near")] == [
        "pets/test/fox/saved.jpg",
        "pets/train/dog/resized.png",
        "pets/train/cat/darker.png",
    ]
    assert store.audit.summarize()["pairs"] == {"identical": NO_PAIRS, "near": ONE_PAIR_PER_SCOPE}
    assert store.fingerprint == clean_store.fingerprint
    assert store.classes == clean_store.classes
    assert [[image.row for image in group.images] for group in store.audit.copies] == [[0, None], [1, None], [2, None]]
    assert store.audit.count_stored_groups() == 0
    store.verify()

    full_store = prepare("folder", [source], Path("full"), keep_duplicates=True)
    assert full_store.class_sizes.sum() == 15
    assert full_store.audit.count_stored_groups() == 3


def test_separate_captures_of_one_noisy_pattern_are_reported_and_kept(source):
    rng = np.random.default_rng(0)
    for index in range(4):
        wave = 0.4 + 0.4 * np.sin(0.6 * np.arange(48)) + rng.uniform(0, 0.2, (48, 48))
        save_image(Image.fromarray((255 * wave).astype(np.uint8)), source / f"train/wave/{index}.png")
    store = prepare("folder", [source])
    assert store.class_sizes.sum() == 16
    assert len(get_group_paths(store, "near")[0]) == 4


def test_padding_does_not_make_dark_wide_images_duplicates(source):
    for index in range(6):
        dark_image = generate_photo(f"night{index}", (160, 60)).point(lambda level: level // 20)
        save_image(dark_image, source / f"train/night/{index}.png")
    store = prepare("folder", [source])
    assert store.class_sizes.sum() == 18
    assert not store.audit.copies


def test_benchmark_keeps_duplicates_and_counts_rotations_once():
    source = layouts.write_omniglot(Path("omniglot"))
    shutil.copy(
        source / "images_background/Greek/character01/0001_01.png",
        source / "images_background/Hebrew/character01/0001_01.png",
    )
    store = prepare("omniglot", [source])
    assert set(store.class_sizes) == {3}
    assert store.audit.summarize()["pairs"]["identical"] == NO_PAIRS | {"across_splits": 1}


def test_different_drawings_of_one_glyph_are_not_near_duplicates(monkeypatch):
    monkeypatch.setattr(synthetic, "CLASS_COUNTS", {"train": 8, "val": 2, "test": 2})
    synthetic.draw_glyphs(Path("glyphs"))
    save_image(Image.open("glyphs/train/glyph000/00.png").resize((64, 64)), Path("glyphs/val/glyph008/copy.jpg"))
    store = prepare("folder", [Path("glyphs")], kind="drawings")
    assert get_group_paths(store, "near") == [["glyphs/train/glyph000/00.png", "glyphs/val/glyph008/copy.jpg"]]


@pytest.mark.real_data
def test_real_miniimagenet_has_seven_identical_pairs_across_splits(real_data):
    store = prepare("miniimagenet", sorted(real_data.glob("miniimagenet-*.tar.gz")))
    assert store.audit.summarize()["pairs"]["identical"]["across_splits"] == 7
    assert store.class_sizes.sum() == 60_000
