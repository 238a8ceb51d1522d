"""The division of a step's episodes between ranks."""

from hypothesis import given
from hypothesis import strategies as st

from fsl_train.runtime.distributed import DistributedContext


@given(st.integers(1, 40), st.integers(1, 12))
def test_rank_slices_partition_a_step_evenly(episode_count, world_size):
    episodes = list(range(episode_count))
    slices = [
        episodes[DistributedContext(rank, world_size).get_rank_slice(episode_count)] for rank in range(world_size)
    ]
    lengths = list(map(len, slices))
    assert [episode for rank_slice in slices for episode in rank_slice] == episodes
    assert lengths[0] == max(lengths) <= min(lengths) + 1
