"""Fast equivalents of torch operations. This package imports no model, and loads Numba and Triton on first use."""

from fsl_train.ops.dispatch import can_fuse_episodes, conv2d, conv_bn_act_pool, run_fused_block
from fsl_train.ops.reference_mode import use_reference_ops
from fsl_train.ops.shortcut import Shortcut

__all__ = ["Shortcut", "can_fuse_episodes", "conv2d", "conv_bn_act_pool", "run_fused_block", "use_reference_ops"]
