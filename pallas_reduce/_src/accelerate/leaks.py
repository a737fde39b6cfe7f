"""Finding a tracer that a function has left behind, where later code would trip over it."""

from __future__ import annotations

import gc
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pallas_reduce._src.accelerate import references
from pallas_reduce._src.accelerate.references import Reach, Referents
from pallas_reduce._src.compat import tracers

_MACHINERY = ("jax", "jaxlib", "pallas_reduce")


def _is_machinery(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in _MACHINERY


def _variables_of_the_process() -> Iterator[object]:
    """Those of each module and of each running function, apart from JAX's and ours."""
    modules = (x for x in list(sys.modules.values()) if isinstance(x, types.ModuleType))
    namespaces = (object.__getattribute__(x, "__dict__") for x in modules)
    yield from (x for x in namespaces if not _is_machinery(x))
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if not _is_machinery(frame.f_globals):
            yield dict(frame.f_locals)


def _data_only(kind: type) -> Referents:
    """Libraries keep closures as the keys of caches, and never call the stale ones again."""
    if kind is types.FunctionType:
        return references.nothing
    return references.usual_referents(kind)


def _description(reach: Reach, trace: tracers.Trace) -> str | None:
    for tracer in reach.tracers_of(trace):
        holders = reach.holders[id(tracer)]
        is_variable = isinstance(holders[0], types.CellType | types.FunctionType)
        place = "a variable" if is_variable else f"an object of type {type(holders[0]).__name__}"
        line = tracers.line_of(tracer)
        return f"a traced value{f' from {line}' if line else ''} behind, in {place}"
    return None


def left_behind(
    roots: Iterable[object], trace: tracers.Trace, census: tracers.Census
) -> str | None:
    """Describes a tracer of an ended trace that user code can still reach, if there is one.

    The roots are the function, its arguments and its result. Each step is slower than the one
    before, and most calls end at the first.
    """
    if not census.may_have_survivors():
        return None
    if found := _description(Reach(roots), trace):
        return found
    for generation in 1, 2:
        gc.collect(generation)
        if not census.may_have_survivors():
            return None
    return _description(Reach(_variables_of_the_process(), _data_only), trace)
