"""Telling a call that becomes part of a larger program from one that runs at once."""

from __future__ import annotations

from typing import Any

from jax.extend import core


def is_staging() -> bool:
    """Whether a jaxpr is being built, as inside `jit`. `grad` and `vmap` alone build none."""
    with core.take_current_trace() as current:
        trace: Any = current
    while trace is not None and not hasattr(trace, "frame"):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None
