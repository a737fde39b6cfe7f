"""Whether a call's results may get non-temporal stores, which only their addresses can tell.

Linux clears a fresh page at its first touch, and that leaves it in the cache, where a non-temporal
store is slower than an ordinary one. By default, glibc gives every large buffer fresh pages.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence

from llvmlite import ir

from pallas_reduce._src.backends.llvm.emitter.vectors import (
    BYTE,
    INDEX,
    POINTER,
    WORD,
    Builder,
    Value,
)
from pallas_reduce._src.backends.llvm.host import LINE_BYTES
from pallas_reduce._src.backends.llvm.kernel import CpuKernel


def _is_resident(b: Builder, address: Value) -> Value:
    page = b.inttoptr(b.and_(address, INDEX(-mmap.PAGESIZE)), POINTER)
    answer = b.variable(BYTE(0))  # A failed call leaves it so.
    b.external("mincore", WORD, [page, INDEX(1), answer])
    return b.trunc(b.load(answer, typ=BYTE), ir.IntType(1))


def suits_non_temporal(b: Builder, kernel: CpuKernel, buffers: Sequence[Value]) -> Value:
    """Whether each such result starts at a line, and has been in use. `buffers` are the call's."""
    operands = len(kernel.problem.operands)
    names = list(kernel.sizes(0))
    verdict = ir.IntType(1)(1)
    for j, buffer in zip(kernel.written, buffers[1 + operands :], strict=False):
        if kernel.non_temporal_bytes[j]:
            start = b.ptrtoint(buffer, INDEX)
            entry = b.at(buffers[0], names.index(("size", operands + j)), 8)
            half = b.udiv(b.load(entry, typ=INDEX, align=4), INDEX(2))
            # An allocator may have touched either end.
            middle = b.plus(start, half, kernel.buffers[j].dtype.itemsize)
            is_aligned = b.icmp_unsigned("==", b.urem(start, INDEX(LINE_BYTES)), INDEX(0))
            verdict = b.and_(verdict, b.and_(is_aligned, _is_resident(b, middle)))
    return verdict
