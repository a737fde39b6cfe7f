"""Launching one planned kernel through Pallas."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_reduce._src import compat
from pallas_reduce._src.backends.mosaic import body, instructions
from pallas_reduce._src.backends.mosaic.buffers import result_buffers
from pallas_reduce._src.plan.schedules import Kernel

_WARPGROUP = 128


def launch(kernel: Kernel, operands: Sequence[Array], totals: Sequence[Array] = ()) -> list[Array]:
    """Returns the kernel's result buffers. Atomics update `totals`, which stand in for them."""
    buffers, in_place = result_buffers(kernel), kernel.problem.in_place
    fresh = [] if totals else [t for j, t in enumerate(buffers) if j not in in_place.values()]
    written = [i in in_place for i in range(len(operands))] + [True] * len([*totals, *fresh])
    types = tuple(compat.mosaic_ref_type(plgpu, written=w) for w in (*written, True))

    @plgpu.inline_mgpu(arg_types=types)
    def per_thread(_: Any, *refs: Any) -> None:
        arrays = zip(refs[:-1], written, strict=True)
        addresses = [instructions.global_address(ref, written=w) for ref, w in arrays]
        for i, j in in_place.items():
            addresses.insert(len(operands) + j, addresses[i])
        body.emit(kernel, addresses, instructions.shared_address(refs[-1]))

    def block(*refs: Any) -> None:
        per_thread(*refs)

    clustered = kernel.cluster > 1
    call = plgpu.kernel(
        block,
        out_type=fresh,
        scratch_types=[plgpu.SMEM((max(kernel.shared_bytes // 4, 4),), jnp.int32)],
        grid=(kernel.grid,),
        grid_names=("block",),
        cluster=(kernel.cluster,) * clustered,
        cluster_names=("rank",) * clustered,
        num_threads=kernel.block_threads // _WARPGROUP,
        thread_name="warpgroup",
        kernel_name=re.sub(r"\W", "_", kernel.problem.graph.name, flags=re.ASCII),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,
        ),
    )
    given = zip((*operands, *totals), written, strict=False)
    arguments: list[Any] = [jax.new_ref(x) if is_written else x for x, is_written in given]
    results = [*call(*arguments), *map(jax.freeze, arguments[len(operands) :])]
    for i, j in in_place.items():
        results.insert(j, jax.freeze(arguments[i]))
    return results
