"""The user's choice of back end, and making it ready."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager

import jax

from pallas_reduce._src.backends import llvm
from pallas_reduce._src.backends.catalog import BACKENDS

_NAMES = ("auto", *BACKENDS)
_VARIABLE = "PALLAS_REDUCE_BACKEND"
# A user context is part of jit's cache key.
_chosen = jax.make_user_context(default_value=None)


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        known = ", ".join(map(repr, _NAMES))
        raise ValueError(f"{source}: unknown back end {name!r}. Choose one of {known}.")
    return name


def use_backend(name: str) -> AbstractContextManager[object]:
    """Chooses the back end for the calls traced inside a `with` block, and for their derivatives.

    "auto" takes the best one that can serve each call. A back end chosen by name serves the call
    or raises ValueError: it never falls back. The default is the environment variable
    `PALLAS_REDUCE_BACKEND`, or else "auto".

    >>> with pr.use_backend("xla"):
    ...     pr.softmax(jnp.zeros(2))
    Array([0.5, 0.5], dtype=float32)
    """
    return _chosen(_checked(name, "use_backend"))


def register_kernels() -> None:
    """Lets this process load a serialized CPU executable that holds this library's kernels.

    Call it before `jax.experimental.serialize_executable.deserialize_and_load`. Nothing else needs
    it, and calling it again does no harm. It starts JAX's devices. Raises RuntimeError where the
    `llvm` back end cannot run.

    >>> pr.register_kernels()
    """
    try:
        llvm.register()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"register_kernels: the CPU kernels cannot run here: {error}") from error


def current_backend() -> str:
    return _chosen.value or _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)
