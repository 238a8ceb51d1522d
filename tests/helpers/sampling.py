"""Small episodes for tests of augmentation and batches, and a reference random generator in Python integers."""

import hashlib
import json

from episodes.sampler import EpisodeSampler, Shape


def sample_small_episodes(store, episode_count=1, seed=0):
    """Return `episode_count` 4-way 1-shot 2-query episodes, of 12 images each, from the train split of `store`."""
    return EpisodeSampler(store, ["train"], Shape(way=4, shot=1, query=2), seed).sample_episodes(0, episode_count)


def compute_reference_splitmix64(state, position):
    """Return the output at `position` of a SplitMix64 generator that starts from `state`."""
    z = (state + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def generate_reference_bits(seed, stream, purpose, episode_id, counter):
    """Return the value of `CounterRng.generate_bits` for the train split."""
    digest = hashlib.sha256(json.dumps([seed, ["train"], stream, purpose]).encode()).digest()
    episode_state = compute_reference_splitmix64(int.from_bytes(digest[:8], "little"), episode_id)
    return compute_reference_splitmix64(episode_state, counter)
