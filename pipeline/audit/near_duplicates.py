"""Finds near-identical images with a bounded amount of work per image, however many of them are similar."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from pipeline.images.codec import to_pil_image

FREQUENCY_COUNT = 8  # along each axis
SIGNATURE_LENGTH = FREQUENCY_COUNT**2 - 1
HASH_COUNT = 16
HASH_BITS = 32
NEIGHBOR_COUNT = 4  # successors that an image is compared with, in the order of each hash
SEARCH_BLOCK_SIZE = 2**14
CANDIDATE_COSINE = 0.95
MAX_CANDIDATES = 4  # failed pixel comparisons after which an image is no longer compared
THUMBNAIL_SIZE = 28
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # JPEG's
MIN_DEVIATION = 1e-3
# In standard deviations of the image's own pixels, so that a blank background is no evidence of a match.
MAX_RMS_ERROR = 0.25
MAX_LOCAL_ERROR = 1.25
# For `is_copy`. Re-encoding at JPEG quality 50 gives up to 0.11; separate captures of one noisy pattern gave 0.15.
MAX_COPY_LUMA_ERROR = 0.13
MAX_COPY_CHROMA_LEVELS = 4.0


@cache
def _compute_dct_basis(size: int) -> np.ndarray:
    """Return the lowest DCT-II basis functions for an axis of `size`, as [FREQUENCY_COUNT, size]."""
    return np.cos(np.pi * np.outer(np.arange(FREQUENCY_COUNT), np.arange(size) + 0.5) / size).astype(np.float32)


def compute_signatures(pixels: np.ndarray) -> np.ndarray:
    """Return the low frequencies of uint8 `pixels` [N, size, size, channels] as unit vectors, or zeros if constant."""
    image_count, size, _, channels = pixels.shape
    basis = _compute_dct_basis(size)
    vertical_spectra = basis @ pixels.reshape(image_count, size, size * channels).astype(np.float32)
    spectra = vertical_spectra @ basis.repeat(channels, axis=1).T / (size * size * channels)
    # Amplitude falls with frequency. Unweighted, all images of a bright sky over dark ground would have similar hashes.
    weights = np.hypot(*np.indices(spectra.shape[1:], np.float32))
    weighted_spectra = (spectra * weights).reshape(image_count, -1)[:, 1:]
    norms = np.linalg.norm(weighted_spectra, axis=1, keepdims=True)
    return weighted_spectra / np.where(norms > 0.01, norms, np.inf)


def are_near_identical(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the images `first` and `second` match everywhere, after normalising brightness and contrast."""
    errors = np.abs(_standardize_thumbnail(first) - _standardize_thumbnail(second))
    return bool(_compute_rms(errors) <= MAX_RMS_ERROR and errors.max() <= MAX_LOCAL_ERROR)


def is_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether `first` and `second` are similar enough to be one image saved twice, so that one may be excluded.

    It is stricter than `are_near_identical` on luma, and tolerates JPEG's chroma error in a low-contrast image.
    """
    first_luma, first_chroma, first_deviation = _split_luma(first)
    second_luma, second_chroma, second_deviation = _split_luma(second)
    luma_errors = np.abs(first_luma - second_luma)
    chroma_error = _compute_rms(first_chroma - second_chroma * first_deviation / second_deviation)
    unscaled_chroma_error = _compute_rms(first_chroma - second_chroma)
    return bool(
        _compute_rms(luma_errors) <= MAX_COPY_LUMA_ERROR
        and luma_errors.max() <= MAX_LOCAL_ERROR
        and (chroma_error <= MAX_RMS_ERROR * first_deviation or unscaled_chroma_error <= MAX_COPY_CHROMA_LEVELS)
    )


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` at the size that `are_near_identical` and `is_copy` compare."""
    reduction_factor = max(1, len(pixels) // THUMBNAIL_SIZE)
    return np.atleast_3d(np.asarray(to_pil_image(pixels).reduce(reduction_factor)))


def _compute_rms(values: np.ndarray) -> np.floating:
    return np.sqrt(np.mean(values**2))


def _split_luma(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the standardised luma of the thumbnail of `pixels`, its chroma in levels, and the luma's deviation."""
    values = make_thumbnail(pixels).astype(np.float32)
    luma = values @ np.array(LUMA_WEIGHTS if values.shape[2] == 3 else [1], np.float32)
    deviation = max(float(luma.std()), MIN_DEVIATION)
    return (luma - luma.mean()) / deviation, values - luma[..., None], deviation


def _standardize_thumbnail(pixels: np.ndarray) -> np.ndarray:
    values = make_thumbnail(pixels).astype(np.float32)
    # The deviation within channels: a strong overall colour must not hide the differences in the pattern.
    deviation = max(float(np.sqrt(values.var(axis=(0, 1)).mean())), MIN_DEVIATION)
    return (values - values.mean()) / deviation


def find_root(parents: dict[int, int], index: int) -> int:
    """Return the root of `index` in the union-find forest `parents`, compressing its path."""
    while (parent := parents.get(index, index)) != index:
        parents[index] = parents.get(parent, parent)
        index = parent
    return index


def find_near_duplicate_groups(signatures: np.ndarray, is_match: Callable[[int, int], bool]) -> list[list[int]]:
    """Return the groups of near-identical images, as indices into `signatures`. `is_match` confirms a pair."""
    parents: dict[int, int] = {}
    rejected_pairs: set[tuple[int, int]] = set()
    rejection_counts = [0] * len(signatures)
    for first, second in _iterate_candidate_pairs(signatures):
        if find_root(parents, first) == find_root(parents, second) or (first, second) in rejected_pairs:
            continue
        if max(rejection_counts[first], rejection_counts[second]) >= MAX_CANDIDATES:
            continue
        if is_match(first, second):
            parents[find_root(parents, second)] = find_root(parents, first)
        else:
            rejected_pairs.add((first, second))
            rejection_counts[first] += 1
            rejection_counts[second] += 1
    return _list_components(parents)


def _list_components(parents: dict[int, int]) -> list[list[int]]:
    """Return the sorted members of each tree in the union-find forest `parents`."""
    members_by_root: dict[int, set[int]] = {}
    for index in list(parents):
        root = find_root(parents, index)
        members_by_root.setdefault(root, {root}).add(index)
    return sorted(map(sorted, members_by_root.values()))


def _iterate_candidate_pairs(signatures: np.ndarray) -> Iterator[tuple[int, int]]:
    """Sort `signatures` by several random-hyperplane hashes, and yield similar neighbours (Charikar, 2002).

    Unlike a hash table, this has no bucket that can overflow.
    """
    rng = np.random.RandomState(0)  # its stream is stable across NumPy versions
    block_starts = range(0, len(signatures), SEARCH_BLOCK_SIZE)
    for _ in range(HASH_COUNT):
        planes = rng.standard_normal((SIGNATURE_LENGTH, HASH_BITS)).astype(np.float32)
        hashes = [
            np.packbits(signatures[start : start + SEARCH_BLOCK_SIZE] @ planes > 0, axis=1) for start in block_starts
        ]
        order = np.argsort(np.concatenate(hashes).view(">u4").ravel(), kind="stable")
        for start in block_starts:
            yield from _find_similar_neighbors(signatures, order[start : start + SEARCH_BLOCK_SIZE + NEIGHBOR_COUNT])


def _find_similar_neighbors(signatures: np.ndarray, indices: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the pairs of neighbours in `indices` whose `signatures` are similar, most similar first."""
    block = signatures[indices]
    scored_pairs: list[tuple[float, int, int]] = []
    for offset in range(1, NEIGHBOR_COUNT + 1):
        cosines = np.einsum("ij,ij->i", block[:-offset], block[offset:])
        positions = np.flatnonzero(cosines >= CANDIDATE_COSINE)
        first_indices = indices[positions].tolist()
        second_indices = indices[positions + offset].tolist()
        scored_pairs += zip(cosines[positions].tolist(), first_indices, second_indices, strict=True)
    for _, first, second in sorted(scored_pairs, reverse=True):
        yield min(first, second), max(first, second)
