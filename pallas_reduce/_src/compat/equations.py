"""The undocumented parts of JAX's equations, for reading and rewriting a user's program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import sysconfig
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from pallas_reduce._src import compat
from pallas_reduce._src.compat import Atom, Aval, Equation, Jaxpr

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        os.path.dirname(jax.__file__),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
_MOST_OBJECTS_SEARCHED = 2000


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """What has the equations and variables. Up to jax 0.10, constants lie in a wrapper."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> dict[core.Var, Any]:
    return dict(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Equation], results: Sequence[Atom]) -> Jaxpr:
    inner = opened(jaxpr)
    new = inner.replace(eqns=list(eqns), outvars=list(results), debug_info=inner.debug_info)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def context_of(eqn: Equation) -> object:
    """Equal for equations that were traced under the same mesh, device placement and metadata."""
    return eqn.ctx


@contextlib.contextmanager
def tracing_like(eqn: Equation, avals: Sequence[Aval]) -> Iterator[Callable[..., Any]]:
    """Yields a `make_jaxpr` for new code that will stand beside `eqn`, inside `shard_map` too."""
    mesh = max((aval.sharding.mesh for aval in avals), key=lambda mesh: mesh.size)
    manual = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    with contextlib.ExitStack() as stack:
        for context in (eqn.ctx.manager, compat.unchecked_types(), jax.disable_jit(False)):
            stack.enter_context(context)
        if not mesh.empty:
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        if manual:
            from jax._src.config import _check_vma

            stack.enter_context(_check_vma(any(map(compat.varying_axes, avals))))
        yield functools.partial(jax.make_jaxpr, axis_env=manual)


def as_called_by(eqn: Equation, caller: Equation) -> Any:
    """The source of an inlined equation. A cached jaxpr has the lines of its first caller."""
    stack = caller.source_info.name_stack + eqn.source_info.name_stack
    return caller.source_info.replace(name_stack=stack)


def _entries(eqn: Equation, kind: str) -> list[str]:
    return [x.name for x in eqn.source_info.name_stack.stack if type(x).__name__ == kind]


def scopes(eqn: Equation) -> list[str]:
    return _entries(eqn, "Scope")


def is_differentiated(eqn: Equation) -> bool:
    """Whether `jax.grad`, `jax.jvp` or their like made this equation."""
    return not {"jvp", "transpose"}.isdisjoint(_entries(eqn, "Transform"))


def location(eqn: Equation) -> str:
    """The innermost line that is the user's own, or else that of a library."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not frame.file_name.startswith((*_LIBRARIES, "<frozen")):
            return f"{os.path.basename(frame.file_name)}:{frame.line_num}"
    return os.path.basename(compat.user_line(eqn).rpartition(" (")[0])


@dataclasses.dataclass(frozen=True, eq=False)
class Note:
    """An entry of an equation's name stack that adds nothing to its name.

    It follows the equation through JAX's transformations and caches, as no side table could.
    """

    content: Any
    name: str = ""

    def wrap(self, names: Any) -> Any:
        return names


def with_note(eqn: Equation, content: object) -> Equation:
    stack = eqn.source_info.name_stack + source_info_util.NameStack((Note(content),))  # type: ignore[arg-type, unused-ignore]
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))


def notes(eqn: Equation) -> list[Note]:
    return [x for x in eqn.source_info.name_stack.stack if isinstance(x, Note)]


def rule_source(eqn: Equation) -> str:
    """Where the rule of a `custom_jvp` call is written."""
    return str(eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info)


def current_trace() -> object:
    with core.take_current_trace() as trace:
        return trace


def _held_by(value: object) -> list[object]:
    if isinstance(value, types.FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    is_opaque = isinstance(value, type | types.ModuleType | jax.Array) or is_jaxpr(value)
    return [] if is_opaque or hasattr(type(value), "process_primitive") else gc.get_referents(value)


def rule_holds_tracer(eqn: Equation, trace: object) -> bool:
    """Whether a custom rule closes over a value of `trace`. The rule runs after that has ended."""
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return False
    pending = [eqn.params.get(name) for name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd")]
    seen = set(map(id, pending))
    for value in pending:
        if isinstance(value, jax.core.Tracer) and getattr(value, "_trace", None) is trace:
            return True
        if len(pending) < _MOST_OBJECTS_SEARCHED:
            new = [x for x in _held_by(value) if id(x) not in seen and gc.is_tracked(x)]
            seen.update(map(id, new))
            pending += new
    return False
