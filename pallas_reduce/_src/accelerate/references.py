"""Walking from some Python objects to all that they refer to, and replacing what is found there.

A traced function leaves tracers in its result, in NNX modules and in the closures of custom rules.
Putting the real values in their places keeps all else as the function left it: the order of dicts,
and the identity of objects. Rebuilding pytrees would lose both.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from pallas_reduce._src.compat import equations, tracers

Referents = Callable[[Any], Iterable[object]]

# A walk ends at these. The first four would lead to the whole process, and a weak dictionary is a
# library's cache.
_CLOSED = (
    type,
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    weakref.WeakKeyDictionary,
    Jaxpr,
    ClosedJaxpr,
)
_IMMUTABLE = (tuple, types.MethodType)


def nothing(_: object) -> Iterable[object]:
    return ()


def attributes(value: object) -> Iterable[object]:
    return [getattr(value, "__dict__", None)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _held_by_function(fn: types.FunctionType) -> Iterable[object]:
    """What it closes over, and in the user's own code the globals that it names."""
    names = () if equations.is_library(fn.__code__.co_filename) else _names_in(fn.__code__)
    held = [*(fn.__closure__ or ()), fn.__defaults__, fn.__kwdefaults__]
    return [*held, *map(fn.__globals__.get, names)]


def usual_referents(kind: type) -> Referents:
    """How to find what an object of this type holds for its user."""
    if kind is types.FunctionType:
        return _held_by_function
    if issubclass(kind, _CLOSED) or tracers.is_trace_type(kind) or tracers.is_staged_type(kind):
        return nothing
    if issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer):
        return nothing
    # The rest of a jitted function is its cache.
    return attributes if str(kind.__module__).startswith("jaxlib") else gc.get_referents


class Reach:
    """The objects that some roots lead to, the nearest first, and the holders of each."""

    def __init__(
        self, roots: Iterable[object], referents_of: Callable[[type], Referents] = usual_referents
    ) -> None:
        self.objects = list({id(x): x for x in roots}.values())
        self.holders: dict[int, list[Any]] = {id(x): [] for x in self.objects}
        by_type: Callable[[Any], Referents] = functools.cache(referents_of)
        for holder in self.objects:
            # What the garbage collector does not track, such as a string, holds no tracer.
            for x in [x for x in by_type(type(holder))(holder) if gc.is_tracked(x)]:
                if id(x) not in self.holders:
                    self.holders[id(x)] = []
                    self.objects.append(x)
                self.holders[id(x)].append(holder)

    def of_type(self, kinds: type | tuple[type, ...]) -> list[Any]:
        return [x for x in self.objects if issubclass(type(x), kinds)]

    def tracers_of(self, trace: tracers.Trace) -> list[tracers.Tracer]:
        return [x for x in self.objects if tracers.belongs_to(x, trace)]

    def replace(self, replacements: Mapping[int, object]) -> None:
        """Puts new objects in the place of those with these ids. Roots must be mutable."""
        stale = {key for key in replacements if key in self.holders}
        pending = list(stale)
        changing: dict[int, Any] = {}
        for key in pending:
            for holder in self.holders[key]:
                if not isinstance(holder, _IMMUTABLE):
                    changing[id(holder)] = holder
                elif id(holder) not in stale:
                    stale.add(id(holder))
                    pending.append(id(holder))
        known = dict(replacements)

        def renewed(x: Any) -> Any:
            if id(x) in stale and id(x) not in known:
                known[id(x)] = _rebuilt(x, renewed)
            return known.get(id(x), x)

        for holder in changing.values():
            _update(holder, renewed)


def _rebuilt(old: Any, renewed: Callable[[Any], Any]) -> Any:
    if isinstance(old, tuple):
        return tuple.__new__(type(old), map(renewed, old))
    return types.MethodType(renewed(old.__func__), renewed(old.__self__))


def _update(holder: Any, renewed: Callable[[Any], Any]) -> None:
    """Goes past any `__setattr__` or `__setitem__`, since a frozen object is completed here."""
    if isinstance(holder, dict):
        for key, x in list(dict.items(holder)):
            dict.__setitem__(holder, key, renewed(x))
    elif isinstance(holder, list | collections.deque):
        base: Any = list if isinstance(holder, list) else collections.deque
        for i, x in enumerate(list(holder)):
            base.__setitem__(holder, i, renewed(x))
    elif isinstance(holder, types.CellType):
        holder.cell_contents = renewed(holder.cell_contents)
    elif isinstance(holder, types.FunctionType):
        holder.__defaults__ = renewed(holder.__defaults__)
    elif isinstance(holder, functools.partial):
        state = renewed(holder.func), renewed(holder.args), holder.keywords, vars(holder)
        holder.__setstate__(state)  # type: ignore[attr-defined]
    else:
        _update(getattr(holder, "__dict__", {}), renewed)
        for slot in _slots_of(type(holder)):
            with contextlib.suppress(AttributeError):  # It is empty, or read-only.
                slot.__set__(holder, renewed(slot.__get__(holder)))


def _slots_of(kind: type) -> list[Any]:
    members = (x for base in kind.__mro__ for x in vars(base).values())
    return [x for x in members if isinstance(x, types.MemberDescriptorType)]
