"""Flax Linen norm layers that take the originals' arguments and checkpoints."""

from pallas_reduce._src.layers.linen import GroupNorm, LayerNorm, RMSNorm

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm"]
