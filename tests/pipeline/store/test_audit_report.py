"""Tests of the audit's pair counts and episode shapes."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.store.audit_report import DuplicateGroup, DuplicateImage, compute_max_episode_shapes
from pipeline.store.manifest import ImageClass


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["train", "test"]), st.sampled_from("abc")), min_size=2, max_size=9))
def test_each_pair_counts_under_the_widest_boundary_it_crosses(labels):
    images = [DuplicateImage(path="", split=split, class_name=class_name) for split, class_name in labels]
    expected = {"within_class": 0, "across_classes": 0, "across_splits": 0}
    for first, second in itertools.combinations(images, 2):
        if first.split != second.split:
            expected["across_splits"] += 1
        elif first.class_name != second.class_name:
            expected["across_classes"] += 1
        else:
            expected["within_class"] += 1
    assert DuplicateGroup(likeness="near", images=images).count_pairs() == expected


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 30), max_size=12))
def test_each_episode_shape_is_maximal(class_sizes):
    shapes = compute_max_episode_shapes([ImageClass(name="", images=size, digest="") for size in class_sizes])
    usable_class_count = sum(size > 1 for size in class_sizes)
    assert bool(shapes) == (usable_class_count > 1)
    for shape in shapes:
        assert sum(size >= shape["shot_plus_query"] for size in class_sizes) >= shape["way"]
        assert sum(size > shape["shot_plus_query"] for size in class_sizes) < shape["way"]
