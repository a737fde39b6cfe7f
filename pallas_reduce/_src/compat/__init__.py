"""This folder has every undocumented or version-dependent JAX name that the package uses."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import backend, core, source_info_util
from jax.interpreters import partial_eval

# `ClosedJaxpr` up to jax 0.10, `Jaxpr` since. Both have `.jaxpr` and `.consts`.
Jaxpr = Any
Equation = Any
Aval = Any
LoweringContext = Any
Device = Any
Atom = Any  # A variable or a literal.
Size = Any  # An integer, or a symbolic dimension.
T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__)
_NOT_THE_USERS = (
    os.path.join(os.path.dirname(jax.__file__), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
    contextlib.__file__,
)


def rebind(eqn: Equation, args: Sequence[Any]) -> list[Any]:
    """Applies an equation's primitive to new arguments."""
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def user_line(eqn: Equation) -> str:
    return source_info_util.summarize(eqn.source_info)


def user_source(eqn: Equation) -> tuple[str, str]:
    """The place and the text of the innermost line outside JAX and this package.

    The text is empty if there is no file to read it from.
    """
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not frame.file_name.startswith(_NOT_THE_USERS):
            text = linecache.getline(frame.file_name, frame.line_num).strip()
            return f"{frame.file_name}:{frame.line_num}", text
    return user_line(eqn), ""


def at_source_of(eqn: Equation) -> AbstractContextManager[object]:
    """Inside, new equations get the source line of this one."""
    return source_info_util.user_context(eqn.source_info.traceback)


def generator_of(key: Aval) -> str:
    return str(key.dtype._impl.name)


def is_threefry_partitionable() -> bool:
    return getattr(jax.config, "jax_threefry_partitionable", True)


def outside_mesh() -> AbstractContextManager[object]:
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


def without_varying_axes(ctx: LoweringContext) -> Any:
    """A lowering context for plain per-device code. By then the types have been checked."""
    return ctx.replace(avals_in=[with_varying_axes(a, frozenset()) for a in ctx.avals_in])


def device_count(ctx: LoweringContext) -> int:
    """How many devices XLA partitions over; 1 inside `shard_map`, whose mesh says the rest."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def is_export(ctx: LoweringContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def default_device() -> Device:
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


def unchecked_varying_axes() -> AbstractContextManager[object]:
    """For per-device code during lowering. By then the types have been checked."""
    from jax._src.config import _check_vma

    return _check_vma(False)  # type: ignore[no-any-return, unused-ignore]


def matmul_precision() -> str | None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined, no-any-return, unused-ignore]


def expand_early(
    primitive: Any, when: Callable[[dict[str, Any]], bool], expand: Callable[..., Any]
) -> None:
    """From jax 0.12 on, a primitive with an `unreduced` result is expanded before lowering."""
    if JAX_VERSION >= (0, 12):
        primitive.is_high = lambda *_, **params: when(params)
        primitive.to_lojax = expand


def default_platform() -> str:
    """The name that lowering rules are registered under. Devices call both GPU makes "gpu"."""
    device = default_device()
    if device.platform != "gpu":
        return device.platform
    return "cuda" if getattr(device, "compute_capability", "")[:1].isdigit() else "rocm"


def platforms(ctx: LoweringContext) -> tuple[str, ...]:
    return tuple(ctx.module_context.platforms)


def local_gpus(ctx: LoweringContext | None = None) -> list[Device]:
    """This process's GPUs: those of the client that will compile, or else the default device's."""
    default = default_device()
    for client in (ctx and ctx.module_context.backend, default.client):
        gpus = [device for device in client.devices() if device.platform == "gpu"] if client else []
        if gpus:
            return [device for device in gpus if device.process_index == default.process_index]
    return []


def once_per_module(ctx: LoweringContext, compute: Callable[[Any], T]) -> T:
    """`compute(ctx)`, remembered for as long as the module is being lowered."""
    cache = getattr(ctx.module_context, "cached_primitive_lowerings", {})
    if compute not in cache:
        cache[compute] = compute(ctx)
    return cache[compute]


def program_being_lowered() -> Jaxpr | None:
    """The whole jaxpr that the running lowering rule is a part of, or None if it cannot be found.

    JAX shows a rule nothing but its own equation, and later readers of an operand are not in the
    module yet. So this reads a local variable of the function that called the rule.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "lower_jaxpr_to_module":
        frame = frame.f_back
    found = frame.f_locals.get("jaxpr") if frame else None
    found = getattr(found, "jaxpr", found)
    return found if hasattr(found, "eqns") else None


def donated_arguments(ctx: LoweringContext, jaxpr: Jaxpr) -> dict[int, int | None]:
    """Maps the index of each donated argument to the result that JAX has paired it with, if any."""
    main = next(iter(ctx.module_context.module.body.operations), None)
    if main is None or "arg_attrs" not in main.attributes:
        return {}
    # Tokens and constants come before the jaxpr's own arguments and results.
    hidden_arguments = len(main.type.inputs) - len(jaxpr.invars)
    hidden_results = len(main.type.results) - len(jaxpr.outvars)
    donated: dict[int, int | None] = {}
    for i, marks in enumerate(main.arg_attrs, -hidden_arguments):
        if i >= 0 and "tf.aliasing_output" in marks:
            donated[i] = marks["tf.aliasing_output"].value - hidden_results
        elif i >= 0 and "jax.buffer_donor" in marks:
            donated[i] = None
    return donated


def scan_carry(eqn: Equation) -> tuple[int, int]:
    """The index of a scan's first carried operand, and how many there are."""
    if "ft_in" in eqn.params:
        constants, carry, _ = eqn.params["ft_in"].unpack()
        return len(constants), len(carry)
    return eqn.params.get("num_consts", 0), eqn.params.get("num_carry", 0)


def is_numeric_array(aval: Aval) -> bool:
    """Not a token, a reference, a random key or the tangent of an integer."""
    if not isinstance(aval, jax.core.ShapedArray):
        return False
    return any(jax.numpy.issubdtype(aval.dtype, kind) for kind in (np.number, np.bool_))


def mesh_axes_of(spec: Any) -> tuple[Any, ...]:
    """A PartitionSpec's entries. Iterating over one that is `reduced` or `unreduced` raises."""
    return tuple(getattr(spec, "partitions", None) or spec.update(reduced=set(), unreduced=set()))


def as_one_operation(fn: Function, name: str) -> Function:
    """Makes `debug_nans` blame a jitted `fn` by `name`, and not run it again step by step."""
    fn.__name__ = fn.__qualname__ = name
    fn._apply_primitive = True  # type: ignore[attr-defined]
    return fn


def without_compiler_options(fn: Function) -> tuple[Function, dict[str, Any]]:
    """A jitted function without its `compiler_options`, which keep it from being traced."""
    settings: Any = getattr(fn, "_jit_info", None)
    options = dict(getattr(settings, "compiler_options_kvs", ()))
    if not options:
        return fn, {}
    from jax._src.pjit import _cpp_pjit

    original = fn.__wrapped__  # type: ignore[attr-defined]
    return _cpp_pjit(original, settings._replace(compiler_options_kvs=())), options


def register_nan_check(primitive: core.Primitive, name_of: Callable[[Any], str]) -> None:
    """Lets checkify look for NaN in a primitive's results, and report `name_of(params)`."""
    try:
        from jax._src.checkify import error_checks, nan_error_check
    except ImportError:
        return

    def check(*args: Any, **params: Any) -> Any:
        named = types.SimpleNamespace(
            name=name_of(params), bind=primitive.bind, multiple_results=True
        )
        return nan_error_check(named, *args, **params)

    error_checks[primitive] = check


class _ReportingList(list[Any]):
    on_append: Callable[[], None]

    def append(self, item: Any) -> None:
        super().append(item)
        self.on_append()


def watch_equations(on_equation: Callable[[], None]) -> None:
    """Has the jaxpr that is now being traced report each new equation, if JAX allows that."""
    with core.take_current_trace() as trace:
        frame: Any = getattr(trace, "frame", None)
    if isinstance(getattr(frame, "tracing_eqns", None), list):
        frame.tracing_eqns = _ReportingList(frame.tracing_eqns)
        frame.tracing_eqns.on_append = on_equation


def gathers_may_abort() -> bool:
    """XLA aborts on a gather along a sharded axis, where there are Manual axes and others."""
    mesh = jax.sharding.get_abstract_mesh()
    return bool(mesh.manual_axes) and len(mesh.auto_axes) > 1
