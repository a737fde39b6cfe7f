"""The Triton back end, for jax 0.10, and by name for AMD GPUs.

jax 0.12.2 has no Pallas-Triton. All that depends on it is in this folder, and only `emitter.py`
imports it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jax import Array

from pallas_reduce._src.backends import base, gpu_buffers
from pallas_reduce._src.backends.triton import notice, planner
from pallas_reduce._src.ir import dtypes, float8, vocabulary
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.passes.pipeline import Machine

_FOR_BOOLS = frozenset({"and", "or", "xor"})
_FOR_NUMBERS = vocabulary.COMPARISONS | {"add", "sub", "mul", "div", "rem", "max", "min"}
_FOR_INTEGERS = _FOR_BOOLS | _FOR_NUMBERS | vocabulary.SHIFTS
_FOR_FLOATS = _FOR_NUMBERS | frozenset(
    """abs acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh exp exp2 expm1 floor log log1p
    neg pow rsqrt sin sinh sqrt tan tanh""".split()
)
# Offsets have 32 bits. This leaves room for a tile's padding.
_MOST_ELEMENTS = 2**31 - 2**24


def _has(x: Node) -> bool:
    dtype = x.args[0].dtype
    if dtype == dtypes.FLOAT64 and x.op == "rem":  # It is not exact for large quotients.
        return False
    if dtypes.is_float(dtype):
        return x.op in _FOR_FLOATS
    return x.op in (_FOR_BOOLS if dtype == dtypes.BOOL else _FOR_INTEGERS)


@functools.cache
def unavailable() -> str | None:
    try:
        from pallas_reduce._src.backends.triton import emitter  # noqa: F401
    except ImportError:
        return "this version of JAX has no Pallas-Triton"
    return None


def _too_large(size: int) -> str | None:
    return "its 32-bit offsets cannot address so many elements" if size > _MOST_ELEMENTS else None


def _emit(kernel: planner.TritonKernel, operands: Sequence[Array]) -> list[Array]:
    from pallas_reduce._src.backends.triton import emitter

    return emitter.launch(kernel, operands)


BACKEND = base.Backend(
    name="triton",
    platforms=("cuda", "rocm"),
    needs="a GPU",
    machine=Machine(_has, merges_tiles=True, has_registers=True, fuses_by_itself=True),
    configure=planner.configure,
    emit=_emit,
    slow_problem=gpu_buffers.why_slow,
    dtypes=base.KERNEL_DTYPES - {"int4", "uint4", *(x.name for x in (*float8.DTYPES, float8.E2M1))},
    lacks=frozenset({"cutoff", "group", "lookup"}),
    options=planner.OPTIONS,
    unavailable=unavailable,
    unsuited=lambda target: base.not_exportable(target) or base.older_than_ampere(target),
    untried=("rocm",),
    while_lowering=notice.silenced,
    too_large=_too_large,
)
