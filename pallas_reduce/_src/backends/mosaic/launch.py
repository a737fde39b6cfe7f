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
    buffers = result_buffers(kernel)
    written = [False] * len(operands) + [True] * (len(buffers) + 1)

    @plgpu.inline_mgpu(arg_types=tuple(compat.mosaic_ref_type(plgpu, written=w) for w in written))
    def per_thread(_: Any, *refs: Any) -> None:
        addresses = [instructions.global_address(ref) for ref in refs[:-1]]
        body.emit(kernel, addresses, instructions.shared_address(refs[-1]))

    def block(*refs: Any) -> None:
        per_thread(*refs)

    clustered = kernel.cluster > 1
    call = plgpu.kernel(
        block,
        out_type=[] if totals else buffers,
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
    refs = [jax.new_ref(total) for total in totals]
    return list(call(*operands, *refs)) or [jax.freeze(ref) for ref in refs]
