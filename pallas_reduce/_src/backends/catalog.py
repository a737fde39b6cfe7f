"""The list of back ends. Nothing else outside their own folders names one."""

from __future__ import annotations

from pallas_reduce._src.backends import llvm, mosaic, triton, xla

# It serves every call, on whole arrays of any shape.
FALLBACK = xla.BACKEND
# On each platform, "auto" takes the first of these that is available there.
KERNEL_BACKENDS = (mosaic.BACKEND, triton.BACKEND, llvm.BACKEND)

BACKENDS = {backend.name: backend for backend in (FALLBACK, *KERNEL_BACKENDS)}
OPTIONS = {name: backend.options for name, backend in BACKENDS.items()}
