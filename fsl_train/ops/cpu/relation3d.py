"""ProxyNet's metric on a CPU without gradients, as direct 3-D convolutions."""

import torch
from torch import Tensor

from episodes.numba_runtime import launch_kernel
from fsl_train.ops.cpu import relation3d_kernels as kernels
from fsl_train.ops.cpu.constants import VECTOR_WIDTH


def compute_distances(
    proxies: Tensor,
    queries: Tensor,
    first_weight: Tensor,
    first_bias: Tensor,
    second_weight: Tensor,
    second_bias: Tensor,
) -> Tensor:
    """Return the fp32 distances [E, n, way] between `proxies` [E, way, H, W, depth] and `queries` [E, n, H, W, depth].

    The weights and biases are those of the two `Conv3d` layers, with their norms folded in.
    """
    way, height, width, depth = proxies.shape[1:]
    hidden_channels = len(first_weight)
    thread_count = torch.get_num_threads()
    parameters = (
        first_weight.permute(1, 0, 3, 4, 2).contiguous(),
        torch.stack([first_bias, torch.zeros_like(first_bias)]),
        second_weight[0].permute(0, 2, 3, 1).contiguous(),
        second_bias,
    )
    workspace = (
        first_weight.new_empty(way, height, hidden_channels, width * depth),
        first_weight.new_empty(thread_count, height, hidden_channels, width * depth),
        first_weight.new_zeros(thread_count, 3, 1, (width + 2) * depth),
        first_weight.new_zeros(thread_count, 3, hidden_channels, (width + 2) * depth),
        first_weight.new_zeros(thread_count, 3, width * depth + VECTOR_WIDTH),
    )
    distances = first_weight.new_empty(*queries.shape[:2], way)
    for episode, episode_distances in enumerate(distances):
        volumes = (maps[episode].float().contiguous() for maps in (proxies, queries))
        launch_kernel(kernels.compute_distances, *volumes, *parameters, episode_distances, *workspace)
    return distances
