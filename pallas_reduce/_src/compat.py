"""Every undocumented or version-dependent JAX name that the package uses."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import backend, core, source_info_util
from jax.interpreters import mlir, partial_eval

# `ClosedJaxpr` up to jax 0.10, `Jaxpr` since. Both have `.jaxpr` and `.consts`.
Jaxpr = Any
Equation = Any
Aval = Any

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__)


def rebind(eqn: Equation, args: Sequence[Any]) -> list[Any]:
    """Applies an equation's primitive to new arguments."""
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def user_line(eqn: Equation) -> str:
    return source_info_util.summarize(eqn.source_info)


def outside_mesh() -> AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def is_high(eqn: Equation) -> bool:
    """Whether this is a hijax call, as `custom_jvp` is under the `jax_custom_jvp3` flag."""
    return eqn.primitive.name == "call_hi_primitive"


def expand_high(closed: Jaxpr) -> Jaxpr:
    if not closed.jaxpr.is_high:
        return closed
    with outside_mesh():
        return partial_eval.lower_jaxpr2(closed)  # type: ignore[attr-defined, unused-ignore]


def register_dce(primitive: core.Primitive, rule: Callable[[list[bool], Equation], Any]) -> None:
    # jax 0.11 passes (used, eqn) and 0.12 passes (used, live_inputs, eqn).
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def without_dead_code(closed: Jaxpr) -> Jaxpr:
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))[0]


def insert_mapped_axis(aval: Aval, position: int, axis_data: Any) -> Aval:
    return core.unmapped_aval(axis_data.size, position, aval, axis_data.explicit_mesh_axis)


def varying_axes(aval: Aval) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying)


def with_varying_axes(aval: Aval, names: frozenset[Any]) -> Aval:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(varying=names))


def without_varying_axes(ctx: Any) -> Any:
    """A lowering context for plain per-device code. By then the types have been checked."""
    return ctx.replace(avals_in=[with_varying_axes(a, frozenset()) for a in ctx.avals_in])


def device_count(ctx: Any) -> int:
    """How many devices XLA partitions over; 1 inside `shard_map`, whose mesh says the rest."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def is_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def default_device() -> Any:
    return backend.get_default_device()


def mesh_device_kind(mesh: Any) -> str | None:
    return getattr(mesh.abstract_device, "device_kind", None)


def dimension_as_value(size: Any) -> jax.Array:
    return jax.numpy.asarray(size)


def mosaic_ref_type(plgpu: Any, *, written: bool) -> Any:
    """jax 0.12 counts a ref given to `inline_mgpu` as written unless it is told otherwise."""
    return plgpu.RefType(write=written) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


@contextlib.contextmanager
def unchecked_types() -> Iterator[None]:
    """For the package's own code during lowering, which a user's strict settings do not concern."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def default_platform() -> str:
    """The name that lowering rules are registered under. Devices call both GPU makes "gpu"."""
    device = default_device()
    if device.platform != "gpu":
        return device.platform
    return "cuda" if getattr(device, "compute_capability", "")[:1].isdigit() else "rocm"


def is_like_donated(ctx: Any, aval: Aval) -> bool:
    """Whether the module's entry point has a donated argument of this type.

    A lowering rule cannot trace its operand back to that argument. If it is another array, XLA
    still keeps the result right, with a copy where one is needed.
    """
    main = next(iter(ctx.module_context.module.body.operations), None)
    if main is None or "arg_attrs" not in main.attributes:
        return False
    shape = "".join(f"{size}x" for size in aval.shape)
    wanted = f"tensor<{shape}{mlir.dtype_to_ir_type(aval.dtype)}>"
    return any(
        str(kind) == wanted and ("tf.aliasing_output" in marks or "jax.buffer_donor" in marks)
        for kind, marks in zip(main.type.inputs, main.arg_attrs, strict=True)
    )


def require_devices_to_lower(primitive: core.Primitive) -> None:
    """Lets a primitive's lowering use `custom_partitioning`. JAX has no public way to say so."""
    from jax._src import dispatch

    dispatch.prim_requires_devices_during_lowering.add(primitive)


@contextlib.contextmanager
def without_triton_notice() -> Iterator[None]:
    """JAX warns that Pallas-Triton is deprecated as it lowers a kernel. No user can help that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield
