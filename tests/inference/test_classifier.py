"""The Classifier class: its inputs, its agreement with the model, saving and concurrency."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import fewshard
from fewshard import Classifier
from fsl_train.models.methods import METHODS
from fsl_train.models.model import FewShotModel
from pipeline.utils.errors import FewshardError
from tests.helpers.examples import UNEVEN_CLASS_SIZES, read_normalized_images, write_near_duplicates, write_photos

CONCURRENT_PREDICTION_SCRIPT = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
import fewshard, numpy as np

images = np.random.default_rng(0).integers(0, 256, (200, 24, 24, 3), np.uint8)
classifier = fewshard.Classifier(sys.argv[1]).fit(images[:8], list("abababab"))
expected = classifier.predict_proba(images)
assert "episodes.numba_runtime" in sys.modules

def check_predictions(_):
    assert np.allclose(classifier.predict_proba(images), expected, atol=1e-4)

# The fork comes first: an exiting thread holds a lock of MKL's, which a child would inherit and wait on forever.
child_pid = os.fork()
if child_pid == 0:
    check_predictions(0)
    os._exit(0)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(check_predictions, range(16)))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
"""


@pytest.mark.parametrize("method", METHODS)
def test_probabilities_match_model_forward(train_checkpoint, store, method):
    checkpoint = train_checkpoint(method)
    has_fixed_shot = METHODS[method].fixed_shot
    class_sizes = dict.fromkeys(UNEVEN_CLASS_SIZES, 2) if has_fixed_shot else UNEVEN_CLASS_SIZES
    examples = write_photos("support", class_sizes)
    queries = write_photos("new", dict.fromkeys(UNEVEN_CLASS_SIZES, 1), seed=1)
    classifier = Classifier(checkpoint).fit("support")

    preprocessing = store.preprocessing
    sorted_sizes = torch.tensor([class_sizes[name] for name in sorted(class_sizes)])
    mask = torch.arange(max(class_sizes.values())) < sorted_sizes[:, None]
    support = torch.zeros(*mask.shape, 3, preprocessing.size, preprocessing.size)
    support[mask] = read_normalized_images(examples, preprocessing)
    query = read_normalized_images(queries, preprocessing)
    with torch.no_grad():
        logits = fewshard.load_model(checkpoint)(support[None], query[None], mask[None])[0]
    expected = (logits * classifier.inverse_temperature).softmax(1)
    assert np.allclose(classifier.predict_proba(queries), expected, atol=2e-3)
    assert classifier.calibrated != has_fixed_shot


def test_constructor_configures_process(train_checkpoint, monkeypatch):
    configure_process = Mock()
    monkeypatch.setattr("fsl_train.inference.classifier.configure_process", configure_process)
    Classifier(train_checkpoint())
    configure_process.assert_called_once_with()


def test_paths_pillow_images_and_arrays_give_equal_predictions(train_checkpoint):
    paths = write_photos("support", UNEVEN_CLASS_SIZES)
    classifier = Classifier(train_checkpoint()).fit("support")
    pillow_images = [Image.open(path) for path in paths]
    arrays = np.stack(pillow_images)
    for images in (pillow_images, arrays, arrays / 255, list(map(str, paths))):
        assert np.array_equal(classifier.predict_proba(images), classifier.predict_proba(paths))
    assert classifier.predict(arrays[0]) == classifier.predict(paths[0]) == classifier.predict(paths)[:1]
    with pytest.raises(FewshardError, match=r"this is \[3, 30, 40\]"):
        classifier.predict([arrays[0].transpose(2, 0, 1)])


def test_add_embeds_only_new_images_and_load_needs_no_example_files(train_checkpoint, monkeypatch):
    checkpoint = train_checkpoint()
    initial_paths = write_photos("support", UNEVEN_CLASS_SIZES)
    added_paths = write_photos("more", {"bat": 3})
    all_paths = initial_paths + added_paths
    reference = Classifier(checkpoint).fit(all_paths, [path.parent.name for path in all_paths])
    incremental = Classifier(checkpoint).fit("support")
    batch_sizes = []
    embed_images = FewShotModel.embed_images

    def record_batch_size(model, images):
        batch_sizes.append(len(images))
        return embed_images(model, images)

    with monkeypatch.context() as patch:
        patch.setattr(FewShotModel, "embed_images", record_batch_size)
        incremental.add(added_paths, "bat").save("saved.pt")
    shutil.rmtree("support")
    loaded = Classifier.load("saved.pt")
    assert batch_sizes == [3]
    assert loaded.classes == reference.classes
    assert np.allclose(loaded.predict_proba(added_paths), reference.predict_proba(added_paths), atol=1e-4)
    with pytest.raises(FewshardError, match="already exists"):
        incremental.save("saved.pt")
    with pytest.raises(FewshardError, match="not a fewshard classifier"):
        Classifier.load(checkpoint)


def test_unknown_rejects_requested_fraction_and_outliers(train_checkpoint):
    write_photos("support", {"a": 60, "b": 60})
    classifier = Classifier(train_checkpoint()).fit("support")
    labels = classifier.predict(write_photos("new", {"a": 150, "b": 150}, seed=1), unknown=0.2)
    assert 0.1 < labels.count(None) / 300 < 0.3
    noise = np.random.default_rng(0).integers(0, 2, (1, 6, 6, 3)).astype(float)
    assert classifier.predict(noise, unknown=0.2) == [None]


def test_low_rejection_rate_holds_out_more_examples(train_checkpoint):
    images = np.random.default_rng(0).integers(0, 256, (1000, 8, 8, 3), np.uint8)
    classifier = Classifier(train_checkpoint()).fit(images, np.arange(1000) % 2)
    assert (
        classifier.compute_rejection_threshold(0.001)
        <= classifier.compute_rejection_threshold(0.002)
        < classifier.compute_rejection_threshold(0.5)
    )
    with pytest.raises(FewshardError, match="at least 2e-05"):
        classifier.compute_rejection_threshold(1e-320)


def test_near_duplicates_are_grouped_across_add_and_save(train_checkpoint):
    paths = write_photos("support", {"a": 3, "b": 3})
    write_near_duplicates(paths[:2])
    Classifier(train_checkpoint()).fit(paths, list("aaabbb")).add("support/a/0_copy.jpg", "a").save("saved.pt")
    classifier = Classifier.load("saved.pt").add("support/a/1_copy.jpg", "a")
    assert classifier.support_set.groups == [0, 1, 2, 3, 4, 5, 0, 1]


@pytest.mark.parametrize("convert", [torch.tensor, np.array, list, lambda labels: list(torch.tensor(labels))])
def test_numeric_labels_are_preserved(train_checkpoint, convert):
    paths = write_photos("support", {"a": 1, "b": 1, "c": 1})
    Classifier(train_checkpoint()).fit(paths[:2], convert([10, 9])).add(paths[2], torch.tensor(-1)).save("saved.pt")
    classifier = Classifier.load("saved.pt")
    assert classifier.classes == [-1, 9, 10]
    assert classifier.predict(paths) == [10, 9, -1]
    with pytest.raises(FewshardError, match="one string or number"):
        classifier.fit(paths, torch.eye(3))


@pytest.mark.parametrize("threading_layer", ["default", "workqueue"])
def test_classifier_predicts_from_threads_and_forked_processes(train_checkpoint, threading_layer):
    environment = os.environ | {
        "NUMBA_THREADING_LAYER": threading_layer,
        "OMP_NUM_THREADS": "2",
        "PYTHONPATH": str(Path(fewshard.__file__).parent),
    }
    command = [sys.executable, "-c", CONCURRENT_PREDICTION_SCRIPT, train_checkpoint()]
    subprocess.run(command, env=environment, check=True, timeout=200)


@pytest.mark.parametrize(("image_count", "expected_grad_modes"), [(3, [True]), (5, [False, False])])
def test_only_large_job_selects_fused_kernels(train_checkpoint, monkeypatch, image_count, expected_grad_modes):
    classifier = Classifier(train_checkpoint())
    grad_modes = []
    classifier.model.backbone.register_forward_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
    monkeypatch.setattr(classifier.model, "flip_average", False)
    monkeypatch.setattr("fsl_train.inference.classifier.CHUNK_SIZE", 4)
    classifier.fit(write_photos("support", {"a": image_count}), "a")
    assert grad_modes == expected_grad_modes
    assert torch.is_grad_enabled()
