"""Tests of augmentation settings, and of the distributions of the sampled parameters."""

import numpy as np
import pytest
import torch
from torchvision.transforms import RandomResizedCrop

from episodes.draws import Augment, sample_augmentation_parameters
from pipeline.utils.errors import FewshardError
from tests.helpers.sampling import sample_small_episodes
from tests.helpers.stores import RGB


@pytest.mark.parametrize(("width", "height", "min_area"), [(84, 84, 0.08), (120, 60, 0.3), (20, 200, 0.08)])
def test_box_distribution_matches_torchvision(store, monkeypatch, width, height, min_area):
    monkeypatch.setattr(store, "source_sizes", np.tile((width, height), (store.class_starts[-1], 1)))
    augment = Augment(crop="resized", crop_from="source", min_area=min_area)
    parameters = sample_augmentation_parameters(augment, sample_small_episodes(store, 1000), store, RGB.size)
    left, top, right, bottom = parameters.source_boxes.T
    assert min(left) >= 0
    assert min(top) >= 0
    assert max(right) <= width
    assert max(bottom) <= height

    torch.manual_seed(0)
    image = torch.empty(3, height, width)
    expected_boxes = np.array([RandomResizedCrop.get_params(image, (min_area, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    thresholds = np.arange(max(width, height))[:, None]
    for actual, expected in zip((top, left, bottom - top, right - left), expected_boxes.T, strict=True):
        actual_cdf = (actual <= thresholds).mean(1)
        expected_cdf = (expected <= thresholds).mean(1)
        assert np.abs(actual_cdf - expected_cdf).max() < 0.04  # Kolmogorov-Smirnov, p = 0.001


def test_parameters_are_uniform_and_uncorrelated(store):
    augment = Augment(crop="pad", pad=2, flip=True, jitter=0.4)
    parameters = sample_augmentation_parameters(augment, sample_small_episodes(store, 1000), store, RGB.size)
    offset_frequencies = np.bincount(parameters.offsets.ravel() + 2) / parameters.offsets.size
    assert offset_frequencies == pytest.approx([0.2] * 5, abs=0.015)
    assert parameters.flips.mean() == pytest.approx(0.5, abs=0.02)
    assert np.quantile(parameters.factors, [0, 0.25, 1]) == pytest.approx([0.6, 0.8, 1.4], abs=0.01)
    correlations = np.corrcoef(np.column_stack(list(parameters.get_arrays().values())).T)
    assert correlations == pytest.approx(np.eye(6), abs=0.04)


def test_mirror_classes_flips_all_images_of_a_class_together(store):
    episodes = sample_small_episodes(store, 500)
    parameters = sample_augmentation_parameters(Augment(mirror_classes=True), episodes, store, RGB.size)
    flips = parameters.flips.reshape(episodes.rows.shape)
    class_flips = flips[:, : episodes.way]  # of each class's one support image
    assert (flips == np.take_along_axis(class_flips, episodes.labels, axis=1)).all()
    assert len(np.unique(class_flips, axis=0)) == 2**episodes.way


@pytest.mark.parametrize(
    "fields",
    [{"crop_from": "source"}, {"flip": True, "mirror_classes": True}, {"zoom": 1}, {"min_area": 0}, {"jitter": -1}],
    ids=str,
)
def test_augment_rejects_invalid_settings(fields):
    with pytest.raises(FewshardError, match=list(fields)[-1]):
        Augment.parse(fields, "augment")
