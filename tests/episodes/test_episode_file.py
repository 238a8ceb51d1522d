"""Tests of the episode file format and its sampler, against EpisodeSampler."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episodes.episode_file import EpisodeFileHeader, EpisodeFileSampler, decode_episode_file, encode_episode_file
from episodes.sampler import EpisodeSampler, Shape
from pipeline.utils.checksums import append_checksum
from pipeline.utils.errors import FewshardError


def encode_test_episodes(store, episodes=3, seed=0, way=3, shot=2, query=2):
    """Return the bytes of an episode file for the test split of `store`."""
    header = EpisodeFileHeader(
        fingerprint=store.fingerprint, split="test", episodes=episodes, seed=seed, way=way, shot=shot, query=query
    )
    return encode_episode_file(store, header)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    shape=st.builds(Shape, st.integers(2, 4), st.integers(1, 3), st.integers(1, 3)),
    episode_count=st.integers(1, 9),
    seed=st.integers(-5, 2**70),
)
def test_file_sampler_matches_episode_sampler(store, shape, episode_count, seed):
    data = encode_test_episodes(store, episode_count, seed, shape.way, shape.shot, shape.query)
    actual = EpisodeFileSampler(decode_episode_file(data, "file"), store).sample_episodes(0, episode_count)
    expected = EpisodeSampler(store, ["test"], shape, seed).sample_episodes(0, episode_count)
    assert np.array_equal(actual.rows, expected.rows)
    assert np.array_equal(actual.labels, expected.labels)
    assert np.array_equal(actual.classes, expected.classes)
    assert np.array_equal(actual.sample_uniform("flip"), expected.sample_uniform("flip"))


def test_decode_rejects_truncation_and_bit_flip_at_every_offset(store):
    data = encode_test_episodes(store)
    for offset in range(len(data)):
        flipped = bytearray(data)
        flipped[offset] ^= 1 << (offset % 8)
        for corrupt_data in (data[:offset], bytes(flipped)):
            with pytest.raises(FewshardError, match=r"test\.npz is corrupt"):
                decode_episode_file(corrupt_data, "test.npz")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("newer version", "Upgrade"),
        ("pickled array", "is corrupt"),
        ("row of train split", "does not hold"),
        ("query repeats support", "does not hold"),
        ("incorrect label", "does not hold"),
    ],
)
def test_invalid_content_is_rejected_despite_valid_checksum(store, fault, message):
    arrays = dict(np.load(io.BytesIO(encode_test_episodes(store))))
    rows = arrays["rows"]
    labels = arrays["labels"]
    match fault:
        case "newer version":
            arrays["header"] = np.array(json.dumps({"format_version": 2}).encode())
        case "pickled array":
            arrays["rows"] = rows.astype(object)
        case "row of train split":
            rows[1, -1] = 0
        case "query repeats support":
            rows[1, -1] = rows[1, 2 * labels[1, -1]]
        case "incorrect label":
            labels[1, 6:] = (labels[1, 6:] + 1) % 3
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    with pytest.raises(FewshardError, match=message):
        EpisodeFileSampler(decode_episode_file(append_checksum(buffer), "test.npz"), store)
