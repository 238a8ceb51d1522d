"""How a user's classes are assigned to train, val and test."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.prepare import prepare
from pipeline.sources.class_splits import split_by_hash
from tests.helpers.label_sources import HASHED_SPLITS, SAMPLES, prepare_store, write_images
from tests.helpers.layouts import generate_photo, get_class_names, save_image, write_archive, write_class_directories

CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


def write_shared_classes(root, splits, class_names):
    """Write every class into every split directory, with different images under the same file names."""
    for split in splits:
        for name in class_names:
            for index in range(2):
                save_image(generate_photo(f"{split}{name}{index}", (12, 12)), root / split / name / f"{index}.png")
    return root


def test_unsplit_source_is_split_by_logged_hash_rule(capsys):
    source = write_class_directories(Path("pets"), CLASS_NAMES)
    store = prepare("folder", [source])
    # The expected order was computed with sha256sum.
    assert get_class_names(store) == {"train": ["dog", "eel"], "val": ["ant", "bee"], "test": ["cat", "fox"]}
    stderr = capsys.readouterr().err
    assert 'sha256("0:NAME")' in stderr
    assert f"train (2): {', '.join(get_class_names(store)['train'])}" in stderr
    archive_store = prepare("folder", [write_archive(source, Path("zoo.tar.gz"), "a/train/b")])
    assert archive_store.path == Path("stores/zoo")
    assert archive_store.fingerprint == store.fingerprint
    assert prepare("folder", list(source.iterdir()), Path("source-per-class")).fingerprint == store.fingerprint


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.text(min_size=1, max_size=5), min_size=3, max_size=60, unique=True))
def test_split_by_hash_fills_every_split_for_any_input_order(names):
    class_splits = split_by_hash(names)
    assert class_splits == split_by_hash(reversed(names))
    counts = Counter(class_splits.values())
    assert len(counts) == 3
    min_count = max(way for way in (1, 2, 5) if len(names) >= 3 * way)
    assert min(counts.values()) >= min_count
    assert counts["val"] == min_count or abs(counts["val"] - 0.16 * len(names)) < 1
    assert counts["test"] == min_count or abs(counts["test"] - 0.2 * len(names)) < 1


def test_class_in_several_domains_stays_in_one_split():
    for domain in ("photo", "sketch", "art"):
        write_images(f"{domain}/{{name}}/{{id}}.png", SAMPLES[::4])
    class_names = get_class_names(prepare_store())
    assert {split: sorted({Path(name).name for name in names}) for split, names in class_names.items()} == HASHED_SPLITS


@pytest.mark.parametrize("splits", [("train", "val", "test"), ("seg_train", "Test set")])
def test_splits_with_identical_classes_are_pooled(splits, capsys):
    store = prepare("folder", [write_shared_classes(Path("pets"), splits, CLASS_NAMES)])
    assert "Pooled the images of train" in capsys.readouterr().err
    unsplit_store = prepare("folder", [write_class_directories(Path("unsplit"), CLASS_NAMES)])
    assert get_class_names(store) == get_class_names(unsplit_store)
    assert store.class_sizes.tolist() == [2 * len(splits)] * 6
    assert store.get_variant()["class_split"] == "pooled-hash-0"


def test_class_split_option_disambiguates_numbered_classes():
    splits = ("train", "val", "test")
    source = write_shared_classes(Path("tiered"), splits, "012")
    store = prepare("folder", [source], class_split="separate")
    assert get_class_names(store) == {split: [f"{split}/{name}" for name in "012"] for split in splits}
    assert prepare("folder", [source], Path("pooled"), class_split="pool").class_sizes.tolist() == [6] * 3


def test_cifar_fs_directories_keep_their_split():
    source = write_class_directories(Path("cifar-fs"), ["meta-train/ant", "meta-val/bee", "meta-test/cat"])
    assert get_class_names(prepare("folder", [source])) == {"train": ["ant"], "val": ["bee"], "test": ["cat"]}


def test_missing_val_classes_are_taken_from_train_only():
    source = write_class_directories(Path("pets"), [*(f"train/{name}" for name in CLASS_NAMES), "test/owl"])
    store = prepare("folder", [source])
    assert get_class_names(store) == {"train": ["ant", "bee", "dog", "eel"], "val": ["cat", "fox"], "test": ["owl"]}


def test_single_test_directory_keeps_its_split_unless_pooled():
    source = write_class_directories(Path("pets/test"), CLASS_NAMES)
    assert get_class_names(prepare("folder", [source])) == {"train": [], "val": [], "test": CLASS_NAMES}
    pooled_store = prepare("folder", [source], Path("pooled"), class_split="pool")
    assert pooled_store.fingerprint == prepare("folder", [source.rename("first_test")]).fingerprint


def test_split_seed_changes_split_and_is_recorded():
    source = write_class_directories(Path("pets"), CLASS_NAMES)
    first, second = (prepare("folder", [source], Path(f"seed{seed}"), split_seed=seed) for seed in (0, 1))
    assert get_class_names(first) != get_class_names(second)
    assert second.get_variant()["class_split"] == "hash-1"
