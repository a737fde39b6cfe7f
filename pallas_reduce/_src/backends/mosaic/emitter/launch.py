"""Launching one planned kernel through Pallas."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_reduce._src import compat
from pallas_reduce._src.backends.mosaic.emitter import body, instructions
from pallas_reduce._src.backends.mosaic.planner.kernel import Finish, GpuKernel
from pallas_reduce._src.plan.plan import Buffer

T = TypeVar("T")
_WARPGROUP = 128


def _with_own_buffers(kernel: GpuKernel) -> list[int]:
    """The results that lie neither in an operand nor in the array of an earlier result."""
    problem = kernel.problem
    return [j for j in dict.fromkeys(problem.owners) if j not in problem.in_place.values()]


def _for_each_result(
    kernel: GpuKernel, own: Sequence[T], operands: Sequence[T] | Mapping[int, T]
) -> list[T]:
    found = dict(zip(_with_own_buffers(kernel), own, strict=True))
    found.update((j, operands[i]) for i, j in kernel.problem.in_place.items())
    return [found[j] for j in kernel.problem.owners]


def _pallas_call(
    kernel: GpuKernel, written: Sequence[bool], fresh: Sequence[Buffer]
) -> Callable[..., Sequence[Array]]:
    """It takes references for the arguments that are `written`, and returns the `fresh` buffers."""
    written = [*written, *[True] * len(fresh)]
    types = tuple(compat.mosaic_ref_type(plgpu, written=w) for w in (*written, True))

    @plgpu.inline_mgpu(arg_types=types)
    def per_thread(_: object, *refs: object) -> None:
        *arrays, shared = refs
        pairs = zip(arrays, written, strict=True)
        addresses = [instructions.global_address(ref, written=w) for ref, w in pairs]
        count = len(kernel.problem.operands)
        results = _for_each_result(kernel, addresses[count:], addresses)
        body.emit(kernel, [*addresses[:count], *results], instructions.shared_address(shared))

    def block(*refs: object) -> None:
        per_thread(*refs)

    is_clustered = kernel.cluster > 1
    return plgpu.kernel(
        block,
        out_type=[jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in fresh],
        scratch_types=[plgpu.SMEM((max(kernel.shared_bytes // 4, 4),), jnp.int32)],
        grid=(kernel.grid,),
        grid_names=("block",),
        cluster=(kernel.cluster,) if is_clustered else (),
        cluster_names=("rank",) if is_clustered else (),
        num_threads=kernel.block_threads // _WARPGROUP,
        thread_name="warpgroup",
        kernel_name=re.sub(r"\W", "_", kernel.problem.graph.name, flags=re.ASCII),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,
        ),
    )


def _launch_with_atomics(kernel: GpuKernel, operands: Sequence[Array]) -> list[Array]:
    """Each buffer starts as its monoid's identity, and the blocks combine their pieces into it."""
    totals = []
    for y, buffer in zip(kernel.problem.results, kernel.stored_buffers, strict=True):
        (identity,) = y.node.args[0].param.identity(y.dtype)
        totals.append(jax.new_ref(jnp.full(buffer.shape, buffer.dtype.type(identity))))
    written = [False] * len(operands) + [True] * len(totals)
    _pallas_call(kernel, written, fresh=[])(*operands, *totals)
    pairs = zip(totals, kernel.buffers, strict=True)
    return [jax.freeze(total).astype(buffer.dtype) for total, buffer in pairs]


def _launch_with_stores(kernel: GpuKernel, operands: Sequence[Array]) -> list[Array]:
    in_place = kernel.problem.in_place
    refs = {i: jax.new_ref(operands[i]) for i in in_place}
    fresh = [kernel.buffers[j] for j in _with_own_buffers(kernel)]
    call = _pallas_call(kernel, [i in refs for i in range(len(operands))], fresh)
    results = list(call(*(refs.get(i, x) for i, x in enumerate(operands))))
    return _for_each_result(kernel, results, {i: jax.freeze(ref) for i, ref in refs.items()})


def _apart_from_slices(arrays: Sequence[Array]) -> list[Array]:
    """Gives each array a barrier, which XLA does not fuse a slice through."""
    return [lax.optimization_barrier(x) for x in arrays]


def launch(kernel: GpuKernel, operands: Sequence[Array]) -> list[Array]:
    """Returns the kernel's buffers."""
    is_atomic = kernel.finish is Finish.ATOMIC
    run = _launch_with_atomics if is_atomic else _launch_with_stores
    if not (is_atomic or kernel.problem.in_place):
        return run(kernel, operands)
    # The kernel writes through an operand's address. If XLA fuses any slice with the call, that
    # operand and the result are two buffers: jax 0.11.2 then loses the result, and later versions
    # copy the operand. XLA also makes slices of its own, so no reading of the jaxpr rules that out.
    return _apart_from_slices(run(kernel, _apart_from_slices(operands)))
