"""Counter-based random numbers in 64-bit integer arithmetic, so that no library version can change them."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class CounterRng:
    """A stateless generator: every value is a pure function of (seed, splits, stream, purpose, episode ID, counter)."""

    seed: int
    splits: tuple[str, ...]
    stream: str

    def generate_bits(self, purpose: str, episode_ids: np.ndarray, counters: np.ndarray) -> np.ndarray:
        """Return uint64 values for `purpose`, in the shape that `episode_ids` and `counters` broadcast to."""
        key_text = json.dumps([int(self.seed), self.splits, self.stream, purpose])
        key = np.frombuffer(hashlib.sha256(key_text.encode()).digest(), "<u8", count=1)
        episode_states = _compute_splitmix64(key, episode_ids)
        return _compute_splitmix64(episode_states, counters)

    def generate_permutation(self, purpose: str, episode_ids: np.ndarray, count: int) -> np.ndarray:
        """Return a permutation of range(`count`) for `purpose` and each of `episode_ids` [E], as [E, count]."""
        return self.generate_bits(purpose, episode_ids[:, None], np.arange(count)).argsort(kind="stable")


def sample_without_replacement(bits: np.ndarray, population_sizes: np.ndarray | int) -> np.ndarray:
    """Convert random `bits` [k, ...] into k distinct indices below `population_sizes` [...].

    The cost is O(k^2), independent of `population_sizes`.
    """
    sampled_counts = np.expand_dims(np.arange(len(bits)), tuple(range(1, bits.ndim)))
    # A Lehmer code: digit i is the rank of sample i among the indices that the earlier samples did not take.
    digits = (bits % (population_sizes - sampled_counts).astype(np.uint64)).astype(np.int32)
    for i in reversed(range(len(digits) - 1)):
        digits[i + 1 :] += digits[i + 1 :] >= digits[i]
    return digits


def _compute_splitmix64(state: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return the output at `position` of a SplitMix64 generator that starts from `state`."""
    z = state + (position.astype(np.uint64) + np.uint64(1)) * GOLDEN_GAMMA
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z
