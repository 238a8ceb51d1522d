"""Classes and splits from directory layouts, through both `prepare folder` and `--support`."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.sources.labels.directories import label_directories
from pipeline.utils.errors import FewshardError
from tests.helpers.label_sources import (
    HASHED_SPLITS,
    SOURCE_SPLITS,
    assert_labels_and_splits,
    prepare_store,
    write_images,
)


@pytest.mark.parametrize(
    ("path_template", "expected_splits"),
    [
        ("{name}/{image_split}/{id}.png", HASHED_SPLITS),
        ("{name}/{split}/{id}.png", SOURCE_SPLITS),
        ("seg_{image_split}/seg_{image_split}/{name}/{id}.png", HASHED_SPLITS),
        ("{phase}/{name}/{id}.png", SOURCE_SPLITS),
        ("v2/{split}/images/{name}/{id}.png", SOURCE_SPLITS),
        ("{split}/{name}/images/{id}.png", SOURCE_SPLITS),
    ],
)
def test_split_directory_is_detected_at_any_depth(path_template, expected_splits):
    write_images(path_template)
    assert_labels_and_splits(expected_splits)


@pytest.mark.parametrize("labelled_template", ["train/{name}/{id}.png", "{name}/{id}.png"])
@pytest.mark.parametrize(
    "directory", ["test", "test_images", "test/test", "test/images", "seg_pred/seg_pred", "unlabeled"]
)
@pytest.mark.parametrize("class_split", [None, "pool"])
def test_unlabelled_directory_is_not_a_class(labelled_template, directory, class_split):
    write_images(labelled_template)
    write_images(f"{directory}/u{{id}}.png")
    with pytest.raises(FewshardError, match=f"data/{directory} has no class directories.*--skip-unlabelled"):
        prepare_store(class_split=class_split)
    assert_labels_and_splits(HASHED_SPLITS, class_split=class_split, skip_unlabelled=True)


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("{name}/images/{id}.png", "{name}/masks/{id}.png"),
        ("images/{name}/{id}.png", "segmentations/{name}/{id}.png"),
        ("{image_split}/{name}/{id}.png", "ground_truth/{name}/{id}.png"),
    ],
)
def test_mask_directory_is_not_a_class(image_template, mask_template):
    write_images(image_template)
    write_images(mask_template)
    with pytest.raises(FewshardError, match="--skip-unlabelled"):
        prepare_store(class_split="pool")
    assert_labels_and_splits(HASHED_SPLITS, skip_unlabelled=True)


def test_numbered_containers_are_not_classes_and_error_names_spreadsheet():
    write_images("part_{image_index}/{id}.png")
    Path("data/labels.xlsx").write_text("PK")
    with pytest.raises(FewshardError, match=r"part_0 has no class directories.*labels\.xlsx.*save it as CSV"):
        prepare_store()


def test_class_name_may_resemble_split_name():
    unambiguous_names = ["train", "bullet_train", "blood_test", "valid", "invalid", "base", "test1", "test2", "masks"]
    for names, trust_names in ((unambiguous_names, False), ([*unambiguous_names, "test", "image"], True)):
        labels = label_directories({("data", name) for name in names}, trust_names)
        assert sorted(labels.values()) == sorted((None, name) for name in names)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.permutations(["group", "class", "split"]),
    st.sampled_from([(), ("x",), ("x", "y")]),
    st.sampled_from(["{}", "{}_set", "meta-{}"]),
)
def test_class_names_are_independent_of_split_depth(levels, wrappers, split_template):
    expected = {}
    for group in "AB":
        for name in ("cat", "dog"):
            for split in ("train", "test"):
                components = {"group": group, "class": name, "split": split_template.format(split)}
                class_name = "/".join(components[level] for level in levels if level != "split")
                expected["data", *wrappers, *map(components.get, levels)] = (split, class_name)
    assert label_directories(set(expected)) == expected
