"""Flax NNX norm layers that take the originals' arguments and checkpoints.

Linen's are in `pallas_reduce.flax.linen`. Both need the `flax` extra.
"""

from pallas_reduce._src.layers.nnx import GroupNorm, LayerNorm, RMSNorm, swap_norms
from pallas_reduce.flax import linen

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm", "linen", "swap_norms"]
