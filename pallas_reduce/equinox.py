"""Equinox norm layers that take the originals' arguments and checkpoints. Needs the extra."""

from pallas_reduce._src.layers.equinox import LayerNorm, RMSNorm, swap_norms

__all__ = ["LayerNorm", "RMSNorm", "swap_norms"]
