"""What JAX does not say openly about code that a lowering rule cannot see."""

from __future__ import annotations

import functools
import inspect
import sys

from jax.extend.core import Primitive


@functools.lru_cache(maxsize=1024)
def is_jaxs_own(primitive: Primitive) -> bool:
    """Whether one of JAX's modules defines it. Another library's rule may lower to anything."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return any(x is primitive for m in modules for x in list(getattr(m, "__dict__", {}).values()))


def is_lowering_a_part() -> bool:
    """Whether XLA will paste this module into another, as it does for `custom_partitioning`."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "build_mlir_module_helper":
        frame = frame.f_back
    return frame is not None
