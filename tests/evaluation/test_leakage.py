"""Detecting test classes that a checkpoint was trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fewshard
from pipeline.store.readers import read_image_digests
from pipeline.utils.errors import FewshardError
from tests.helpers.runs import downgrade_run
from tests.helpers.stores import generate_encoded_image


def prepare_store(source, seed_by_class):
    """Write images to the directory `source`, and prepare it. `seed_by_class` maps split/name to the images' seed."""
    for class_path, seed in seed_by_class.items():
        directory = Path(source, class_path)
        directory.mkdir(parents=True)
        rng = np.random.default_rng(seed)
        for index in range(4):
            (directory / f"{index}.png").write_bytes(generate_encoded_image(rng, (16, 16)))
    return fewshard.prepare("folder", source, size=16)


@pytest.fixture
def training_result():
    """Return the result of training on the directory `first`."""
    return fewshard.train(prepare_store("first", {"train/cat": 1, "train/7": 2, "val/a": 3, "val/b": 4}), steps=1)


@pytest.mark.parametrize(
    ("test_classes", "leaked_class"),
    [({"Cat": 20, "owl": 21}, "Cat"), ({"renamed": 2, "owl": 21}, "renamed"), ({"7": 20, "owl": 21}, None)],
)
def test_training_class_is_detected_by_name_or_images(training_result, test_classes, leaked_class):
    store = prepare_store("second", {"train/elk": 9} | {f"test/{name}": seed for name, seed in test_classes.items()})
    if leaked_class:
        with pytest.raises(FewshardError, match=f"trained on 1 of the 2 test classes.*{leaked_class}"):
            fewshard.evaluate(training_result.checkpoint, store)
    else:
        assert fewshard.evaluate(training_result.checkpoint, store).fingerprint == store.fingerprint


@pytest.mark.parametrize("is_version_1", [False, True])
@pytest.mark.parametrize("change", ["image removed", "file renamed", "image added"])
def test_renamed_and_modified_training_class_is_detected_by_images(training_result, change, is_version_1):
    run = training_result.run
    if is_version_1:
        downgrade_run(run)
    shutil.copytree("first/train/cat", "second/test/x")
    shutil.copytree("first/val/a", "second/test/y")
    if change == "image added":
        shutil.copy("first/val/b/0.png", "second/test/x/new.png")
    elif change == "file renamed":
        Path("second/test/x/0.png").rename("second/test/x/z.png")
    else:
        Path("second/test/x/0.png").unlink()
    store = fewshard.prepare("folder", "second", size=20)
    with pytest.raises(FewshardError, match=r"1 of the 2 test classes.*images: x"):
        fewshard.evaluate(run, store, allow_shared_names=True)
    with pytest.raises(FewshardError, match=r"1 of the 2 classes.*images: x"):
        fewshard.evaluate_support("second/test", checkpoint=run)


def test_shared_name_can_be_allowed_and_single_shared_image_is_reported(training_result, cli):
    prepare_store("source", {"test/cat": 20, "test/owl": 21})
    shutil.copy("first/train/7/0.png", "source/test/owl/shared.png")
    store = fewshard.prepare("folder", "source", "store", size=16)
    command = ["eval", "--ckpt", training_result.run, "--store", store.path]
    assert "--allow-shared-names" in cli(*command)[2]
    _, stdout, _ = cli(*command, "--allow-shared-names")
    assert "classes of these names" in stdout
    assert "trained on 1 of these images" in stdout


def test_digests_computed_for_version_1_store_match_recorded_digests(store):
    version_1_store = fewshard.open_store(store.path)
    del version_1_store.manifest.files["digests.bin"]
    assert np.array_equal(read_image_digests(version_1_store, "val"), read_image_digests(store, "val"))
