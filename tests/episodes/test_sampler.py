"""Tests of the episode and class-batch samplers, including a reference implementation in Python integers."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episodes.sampler import ClassBatchSampler, EpisodeSampler, Shape
from pipeline.utils.errors import FewshardError
from tests.helpers.sampling import generate_reference_bits
from tests.helpers.stores import make_store

UNEVEN_CLASS_SIZES = {"train": [4, 9, 5, 7, 6, 4], "val": [3, 5, 4], "test": []}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Return a benchmark store, from which the sampler may not exclude classes."""
    return make_store(tmp_path_factory.mktemp("store"), UNEVEN_CLASS_SIZES, dataset="cub")


def sample_reference_episode(shape, seed, stream, episode_id):
    """Return the classes and the (row, label) pairs of the train episode `episode_id`."""

    def generate_bits(purpose, counter):
        return generate_reference_bits(seed, stream, purpose, episode_id, counter)

    def pop_random(remaining, purpose, counter):
        return remaining.pop(generate_bits(purpose, counter) % len(remaining))

    class_sizes = UNEVEN_CLASS_SIZES["train"]
    remaining_classes = list(range(len(class_sizes)))
    classes = [pop_random(remaining_classes, "classes", label) for label in range(shape.way)]
    supports = []
    queries = []
    for label, store_label in enumerate(classes):
        remaining_rows = list(range(sum(class_sizes[:store_label]), sum(class_sizes[: store_label + 1])))
        rows = [pop_random(remaining_rows, "images", label << 32 | index) for index in range(shape.shot + shape.query)]
        supports += [(row, label) for row in rows[: shape.shot]]
        queries += [(row, label) for row in rows[shape.shot :]]
    query_order = sorted(range(len(queries)), key=lambda index: generate_bits("queries", index))
    return classes, supports + [queries[index] for index in query_order]


def assert_uniform(outcomes, category_count):
    """Assert that Pearson's chi-squared statistic of `outcomes` is within five standard deviations of its mean."""
    counts = np.array(list(Counter(outcomes).values()))
    assert len(counts) == category_count
    chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    degrees_of_freedom = category_count - 1
    assert chi_squared < degrees_of_freedom + 5 * (2 * degrees_of_freedom) ** 0.5


def test_samplers_match_pinned_values(store):
    episodes = EpisodeSampler(store, ["train"], Shape(3, 1, 2), seed=0).sample_episodes(7, 1)
    assert episodes.rows.tolist() == [[12, 31, 14, 32, 8, 15, 17, 5, 33]]
    assert episodes.labels.tolist() == [[0, 1, 2, 1, 0, 2, 2, 0, 1]]
    class_batches = ClassBatchSampler(store, ["train"], 6, seed=0).sample_episodes(7, 1)
    assert class_batches.rows.tolist() == [[33, 26, 28, 6, 25, 21]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    shape=st.builds(Shape, st.integers(2, 6), st.integers(1, 2), st.integers(1, 2)),
    seed=st.integers(-5, 2**70),
    stream=st.sampled_from(["", "stage0", "validation"]),
    first_id=st.integers(0, 2**40),
)
def test_episodes_match_reference_implementation(store, shape, seed, stream, first_id):
    episodes = EpisodeSampler(store, ["train"], shape, seed, stream).sample_episodes(first_id, 3)
    for array in (episodes.rows, episodes.labels, episodes.classes, episodes.episode_ids):
        assert array.dtype == np.int64
    for index in range(3):
        expected_classes, expected_images = sample_reference_episode(shape, seed, stream, first_id + index)
        assert episodes.classes[index].tolist() == expected_classes
        assert list(zip(episodes.rows[index], episodes.labels[index], strict=True)) == expected_images
        expected_uniform = (generate_reference_bits(seed, stream, "flip", first_id + index, 1) >> 11) / 2**53
        assert episodes[index : index + 1].sample_uniform("flip")[1] == expected_uniform


def test_rows_match_labels_and_are_unique(store):
    episodes = EpisodeSampler(store, ["train", "val"], Shape(9, 2, 1), 0).sample_episodes(0, 300)
    true_classes = np.searchsorted(store.class_starts, episodes.rows, side="right") - 1
    assert (np.take_along_axis(episodes.classes, episodes.labels, axis=1) == true_classes).all()
    assert (np.diff(np.sort(episodes.rows)) > 0).all()
    assert (episodes.labels[:, :18] == np.arange(9).repeat(2)).all()
    assert (np.sort(episodes.labels[:, 18:]) == np.arange(9)).all()


def test_classes_images_and_query_order_are_uniform(store):
    episodes = EpisodeSampler(store, ["train"], Shape(3, 2, 1), 1).sample_episodes(0, 30_000)
    assert_uniform(map(tuple, episodes.classes), 6 * 5 * 4)
    assert_uniform(map(tuple, episodes.rows[episodes.classes[:, 0] == 1, :2]), 9 * 8)
    assert_uniform(map(tuple, episodes.labels[:, 6:]), 6)
    assert_uniform(zip(episodes.classes[:-1:2, 0], episodes.classes[1::2, 0], strict=True), 36)


def test_each_seed_and_stream_gives_different_episodes(store):
    samplers = [
        EpisodeSampler(store, ["train"], Shape(3, 1, 1), seed, stream)
        for seed, stream in itertools.product([0, 1], ["", "stage0"])
    ]
    assert len({sampler.sample_episodes(0, 5).rows.tobytes() for sampler in samplers}) == 4


@pytest.mark.parametrize(
    ("split", "shape", "message"),
    [
        ("train", Shape(7, 1, 1), "needs 7 classes.* has 6"),
        ("train", Shape(2, 2, 3), "needs 5 images.*2 of the 6 classes.*train0 has 4, train5 has 4.*to 4 or less"),
        ("train", Shape(1, 1, 1), "1-way 1-shot 1-query episode is invalid"),
        ("train", Shape(2, 0, 1), "is invalid"),
        ("train", Shape(2, 1, 0), "is invalid"),
        ("test", Shape(2, 1, 1), "no classes in the test split"),
        ("dev", Shape(2, 1, 1), "Unknown split"),
    ],
)
def test_episode_sampler_rejects_invalid_split_or_shape(store, split, shape, message):
    with pytest.raises(FewshardError, match=message):
        EpisodeSampler(store, [split], shape, 0)


def test_episode_sampler_excludes_small_classes_of_folder_dataset(tmp_path):
    store = make_store(tmp_path / "store", UNEVEN_CLASS_SIZES)
    sampler = EpisodeSampler(store, ["train"], Shape(3, 2, 3), 0)
    assert sampler.left_out == ["train0", "train5"]
    assert sampler.class_count == 4
    assert set(sampler.sample_episodes(0, 50).classes.ravel()) == {1, 2, 3, 4}
    with pytest.raises(FewshardError, match=r"needs 7 images.*to 6 or less"):
        EpisodeSampler(store, ["train"], Shape(3, 2, 5), 0)


def test_class_batches_permute_all_rows_each_epoch(store):
    sampler = ClassBatchSampler(store, ["val"], 4, 0)
    batches = sampler.sample_episodes(0, 9)
    epochs = batches.rows.reshape(3, 12)
    val_rows = store.get_rows("val")
    assert (np.sort(epochs) == val_rows).all()
    assert len(np.unique(epochs, axis=0)) == 3
    val_labels = np.repeat([0, 1, 2], UNEVEN_CLASS_SIZES["val"])
    assert (batches.labels == val_labels[batches.rows - val_rows.start]).all()
    assert batches.way == batches.shot == 0
    assert batches.classes.shape == (9, 0)
    assert sampler.class_count == 3
    assert (ClassBatchSampler(store, ["val"], 4, 0).sample_episodes(5, 2).rows == batches.rows[5:7]).all()


def test_class_batches_drop_different_remainder_each_epoch(store):
    epochs = ClassBatchSampler(store, ["val"], 5, 0).sample_episodes(0, 20).rows.reshape(10, 10)
    assert (np.diff(np.sort(epochs)) > 0).all()
    assert set(epochs.ravel()) == set(store.get_rows("val"))


@pytest.mark.parametrize("batch_size", [0, 13])
def test_class_batch_sampler_rejects_invalid_batch_size(store, batch_size):
    with pytest.raises(FewshardError, match="from 1 to 12"):
        ClassBatchSampler(store, ["val"], batch_size, 0)
