"""What JAX does not say openly about code that a lowering rule cannot see."""

from __future__ import annotations

import functools
import inspect
import sys

from jax.extend.core import Primitive

_KNOWN = ("jax.", "pallas_reduce.")


@functools.lru_cache(maxsize=1024)
def is_foreign(primitive: Primitive) -> bool:
    """Whether neither JAX nor this package defines it, so that its rule may lower to anything."""
    modules = (module for name, module in list(sys.modules.items()) if name.startswith(_KNOWN))
    values = (x for module in modules for x in list(getattr(module, "__dict__", {}).values()))
    return not any(x is primitive for x in values)


def is_lowering_a_part() -> bool:
    """Whether XLA will paste this module into another, as it does for `custom_partitioning`."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "build_mlir_module_helper":
        frame = frame.f_back
    return frame is not None
