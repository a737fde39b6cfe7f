"""JAX's settings for random numbers, and its checker of key reuse."""

from __future__ import annotations

import jax
import numpy as np

from pallas_reduce._src.compat import Jaxpr


def gumbel_mode() -> str:
    """What `jax.random.gumbel` draws by default. jax 0.10 leaves it out of `jit`'s cache key."""
    return "high" if getattr(jax.config, "jax_high_dynamic_range_gumbel", False) else "low"


def consumed_keys(closed: Jaxpr) -> dict[int, np.ndarray]:
    """Maps the index of each key that a jaxpr uses up to a mask of the part that it uses.

    Constants are counted after the arguments. It is empty unless `jax.debug_key_reuse` is on.
    """
    if not getattr(jax.config, "jax_debug_key_reuse", False):
        return {}
    try:
        from jax.experimental.key_reuse._core import jaxpr_type_signature
    except ImportError:
        return {}
    return {sink.idx: np.asarray(sink.mask) for sink in jaxpr_type_signature(closed.jaxpr).sinks}
