"""Other libraries' versions of the main operations, wherever they import."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.workloads import with_gradients

Thunk = Callable[[], Any]
# torch.compile takes seconds for each shape, so it gets only these row lengths.
_COMPILED_LENGTHS = (4096, 131072)


@functools.cache
def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def wait(result: Any) -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    jax.block_until_ready(result)


def _torch(op: str, args: Sequence[jax.Array], backward: bool) -> tuple[str, Thunk] | None:
    torch, length = _optional("torch"), args[backward].shape[-1]
    on_gpu = jax.default_backend() != "cpu"
    if torch is None or (on_gpu and length not in _COMPILED_LENGTHS):
        return None
    functional = torch.nn.functional
    fn = {
        "softmax": lambda x: functional.softmax(x, -1),
        "layer_norm": lambda x, w, b: functional.layer_norm(x, (length,), w, b, 1e-6),
        "rms_norm": lambda x, w: functional.rms_norm(x, (length,), w, 1e-6),
        "cross_entropy": lambda x, y: functional.cross_entropy(x.float(), y, reduction="none"),
    }.get(op)
    if fn is None:
        return None
    if on_gpu:
        torch.compiler.reset()
        fn = torch.compile(fn, dynamic=False)

    def tensor(x: jax.Array) -> Any:
        dtype = torch.int64 if x.dtype == np.int32 else getattr(torch, x.dtype.name)
        return torch.from_dlpack(x).to(dtype, copy=True)

    tensors = list(map(tensor, args))
    name = "torch.compile" if on_gpu else "torch"
    if not backward:
        return name, lambda: fn(*tensors)
    cotangent, *operands = tensors
    moving = [x.requires_grad_() for x in operands if x.is_floating_point()]
    return name, lambda: torch.autograd.grad(fn(*operands), moving, cotangent)


def _old_pallas(op: str, args: Sequence[jax.Array], backward: bool) -> tuple[str, Thunk] | None:
    """JAX shipped these Triton kernels up to 0.11. The norms take rank 3 and need an offset."""
    module = _optional(f"jax.experimental.pallas.ops.gpu.{op}")
    too_long = args[backward].shape[-1] > 16384
    if (
        module is None
        or jax.default_backend() == "cpu"
        or too_long
        or (op == "softmax" and backward)
    ):
        return None

    def fn(x: jax.Array, *weights: jax.Array) -> jax.Array:
        if op == "softmax":
            return module.softmax(x)
        offset = weights[1] if weights[1:] else jax.numpy.zeros_like(weights[0])
        return getattr(module, op)(x[None], weights[0], offset, eps=1e-6)[0]

    return "pallas.ops", functools.partial(jax.jit(with_gradients(fn) if backward else fn), *args)


def _by_hand(op: str, args: Sequence[jax.Array], backward: bool) -> tuple[str, Thunk] | None:
    kernels = None if jax.default_backend() == "cpu" else _optional("benchmarks.triton_kernels")
    if (
        kernels is None
        or op not in ("softmax", "layer_norm")
        or args[backward].shape[-1] > kernels.LONGEST
    ):
        return None
    return "hand-written", functools.partial(
        jax.jit(getattr(kernels, op)), *args[backward:], *args[:backward]
    )


def contenders(op: str, axis: int, args: Sequence[jax.Array], backward: bool) -> dict[str, Thunk]:
    thunks = {}
    for peer in (_torch, _old_pallas, _by_hand) if axis == -1 else ():
        try:
            if found := peer(op, args, backward):
                wait(found[1]())
                thunks[found[0]] = found[1]
        except Exception as error:  # A peer's failure is no reason to lose our own figures.
            print(
                f"  left out {peer.__name__[1:]}: {type(error).__name__}: {error}"[:300],
                file=sys.stderr,
            )
    return thunks
