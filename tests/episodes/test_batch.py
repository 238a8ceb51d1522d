"""Tests of Batch."""

import pytest
import torch

from episodes.batch import Batch
from tests.helpers.sampling import sample_small_episodes


@pytest.mark.parametrize("image_size", [8, 21])
def test_halve_resolution_averages_2x2_blocks(store, image_size):
    episodes = sample_small_episodes(store, episode_count=2)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(*episodes.rows.shape, image_size, image_size, 3, generator=generator).movedim(4, 2)
    even_size = image_size // 2 * 2
    blocks = images[..., :even_size, :even_size].unflatten(4, (-1, 2)).unflatten(3, (-1, 2))
    torch.testing.assert_close(Batch.from_indices(episodes, images).halve_resolution().images, blocks.mean((4, 6)))
