"""Omniglot's class split, rotations, pixels and source layouts."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.prepare import prepare
from pipeline.sources import omniglot
from pipeline.utils.errors import FewshardError
from tests.helpers import layouts
from tests.helpers.layouts import get_class_names, read_published_split, read_zarr_pixels, save_image, write_archive


@pytest.fixture
def source():
    return layouts.write_omniglot(Path("omniglot"))


def list_rotated_classes(*characters):
    return [f"{character}/rot{rotation}" for character in characters for rotation in ("000", "090", "180", "270")]


def test_store_has_vinyals_split_with_four_rotations(source):
    store = prepare("omniglot", [source])
    assert get_class_names(store) == {
        "train": list_rotated_classes(
            "Angelic/character01", "Greek/character01", "Greek/character02", "Gurmukhi/character41"
        ),
        "val": list_rotated_classes("Hebrew/character01"),
        "test": list_rotated_classes("Gurmukhi/character42", "Syriac_(Serto)/character01"),
    }
    assert store.path == Path("stores/omniglot")
    assert store.summarize()["partial"]


@pytest.mark.parametrize("options", [{"resample": "nearest"}, {}])
def test_pixels_match_snell_preprocessing_or_are_anti_aliased(source, options):
    store = prepare("omniglot", [source], **options)
    rows = iter(zip(read_zarr_pixels(store), store.origins, strict=True))
    for image_class in store.classes:
        character, rotation = image_class.name.split("/rot")
        for file in sorted(source.glob(f"*/{character}/*.png")):
            pixels, origin = next(rows)
            image = Image.open(file).rotate(int(rotation))
            if options:
                expected = 1 - np.array(image.resize((28, 28)), np.float32)
            else:
                expected = 1 - np.array(image.convert("L").resize((28, 28), Image.Resampling.LANCZOS)) / 255
            actual = (pixels[..., 0] / 255 - store.preprocessing.mean) / store.preprocessing.std
            assert origin == file.name
            np.testing.assert_array_equal(actual, expected)
    assert next(rows, None) is None


def test_official_zips_alphabet_zips_and_duplicate_sources_have_one_fingerprint(source):
    expected = prepare("omniglot", [source]).fingerprint
    official_zips = [write_archive(subset, Path(f"{subset.name}.zip")) for subset in source.iterdir()]
    alphabet_zips = [write_archive(path, Path(f"{path.name}.zip"), prefix="") for path in source.glob("*/*")]
    for index, sources in enumerate([official_zips, alphabet_zips, [source, *official_zips]]):
        assert prepare("omniglot", sources, Path(f"out{index}")).fingerprint == expected


def test_prepare_rejects_renamed_alphabet(source):
    (source / "images_background/Hebrew").rename(source / "images_background/hebrew")
    with pytest.raises(FewshardError, match="'hebrew' is not one of Omniglot's alphabets"):
        prepare("omniglot", [source])


def test_prepare_reads_merged_and_resized_copies(source):
    for file in source.glob("*/*/*/*"):
        image = Image.open(file)
        relative_path = Path(*file.parts[2:])
        save_image(image, "merged" / relative_path)
        save_image(image.convert("L").resize((28, 28), Image.Resampling.LANCZOS), "omniglot_resized" / relative_path)
    original, merged, resized = (
        prepare("omniglot", [Path(name)], Path("out", name)) for name in (source, "merged", "omniglot_resized")
    )
    assert merged.fingerprint == original.fingerprint != resized.fingerprint
    assert get_class_names(resized) == get_class_names(original)
    assert resized.get_variant()["source_side"] == 28
    np.testing.assert_array_equal(read_zarr_pixels(resized)[:3], read_zarr_pixels(original)[:3])


def test_split_has_published_alphabet_counts():
    assert Counter(omniglot.SPLIT_BY_ALPHABET.values()) == {"train": 33, "val": 5, "test": 12}


@pytest.mark.real_data
@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_split_matches_published_list(real_data, split):
    rows = [line.split("/") for line in read_published_split(real_data, f"omniglot_vinyals/{split}.txt").split()]
    assert {omniglot.get_split(alphabet, int(character[-2:])) for alphabet, character, _ in rows} == {split}


@pytest.mark.real_data
def test_prepare_reads_official_zip(real_data):
    store = prepare("omniglot", [real_data / "images_background_small1.zip"], resample="nearest")
    alphabets = ("Balinese/", "Early_Aramaic/", "Greek/", "Korean/", "Latin/")
    for split, class_names in get_class_names(store).items():
        lines = read_published_split(real_data, f"omniglot_vinyals/{split}.txt").split()
        assert class_names == sorted(line for line in lines if line.startswith(alphabets))
    assert set(store.class_sizes) == {20}
    assert np.unique(read_zarr_pixels(store)).tolist() == [0, 255]
