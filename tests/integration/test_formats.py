"""Files in each released format still load correctly. Never regenerate a fixture: add one for a new version."""

import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
import zarr

import fewshard
from fsl_train.checkpoint import serialize_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def version_1():
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)


def test_version_1_store_opens(version_1):
    store = fewshard.open_store("store")
    store.verify()
    assert store.fingerprint == "697b90a7ff2902b5fe32c93c884af8f0bd86aa51ac851b77ec19de78a5599bd8"
    assert store.class_sizes.tolist() == [3] * 7


@pytest.mark.parametrize("loader", ["zarr", "webdataset"])
def test_version_1_checkpoint_reproduces_scores(version_1, loader):
    result = fewshard.evaluate("last.pt", episodes=20, loader=loader)
    assert (result.accuracy, result.loss) == pytest.approx((40.0000, 0.70103), abs=1e-4)


def test_version_1_run_resumes(version_1):
    assert fewshard.train(out=".", resume=True).steps == 5


def test_version_1_frozen_episodes_match_sampler(version_1):
    expected = fewshard.evaluate("last.pt", way=2, shot=1, query=2, episodes=20)
    assert fewshard.evaluate("last.pt", frozen="episodes.npz").accuracies == expected.accuracies
    assert fewshard.evaluate("last.pt", frozen="episode-shards").accuracies == expected.accuracies[:2]
    assert len(set(expected.accuracies)) > 1


def test_version_1_classifier_reproduces_probabilities(version_1):
    classifier = fewshard.Classifier.load("classifier.pt")
    pixels = zarr.open_array("store/images.zarr/images")[5]
    assert classifier.support_set.labels == ["a", "a", "a", "b", "b"]
    assert classifier.predict_proba(pixels)[0] == pytest.approx([0.530926, 0.469074], abs=1e-5)


def test_version_2_files_reproduce_results():
    shutil.copytree(FIXTURES / "v2", ".", dirs_exist_ok=True)
    store = fewshard.open_store("store")
    store.verify()
    assert store.fingerprint == "53676bf60d59c855bddd0f2c5939b16e173d4a71b4c9afc49a9d085fc7b229b5"
    assert (store.preprocessing.fit, store.preprocessing.intensity_range) == ("pad", (0, 4095))
    result = fewshard.evaluate("best.pt", episodes=20)
    assert (result.accuracy, result.loss, result.finished) == pytest.approx((43.75, 0.69748, True), abs=1e-4)
    classifier = fewshard.Classifier.load("classifier.pt")
    pixels = zarr.open_array("store/images.zarr/images")[5]
    assert (classifier.classes, classifier.support_set.groups) == ([7, 9], [0, 1, 2, 3, 4, 0])
    assert classifier.predict_proba(pixels)[0] == pytest.approx([0.521889, 0.478111], abs=1e-5)


def test_serialization_holds_one_copy_of_tensors():
    weights = torch.ones(2**23)
    tracemalloc.start()
    try:
        serialize_tensors({"weights": weights})
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert weights.nbytes < peak_bytes < 1.5 * weights.nbytes
