"""Tracing a call whose function or arguments hold state, such as NNX modules."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import Partial

Function = Callable[..., Any]
# For each of our wrappers, the same function as a pytree.
_wrappers: weakref.WeakKeyDictionary[Function, Partial] = weakref.WeakKeyDictionary()


def _call(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def as_pytree(fn: Function) -> Function:
    """The same function, with the objects that it is bound to among its leaves."""
    if inspect.isfunction(fn):
        return _wrappers.get(fn, fn)
    if inspect.ismethod(fn):
        return Partial(_call, as_pytree(fn.__func__), fn.__self__)
    if type(fn) is functools.partial:
        return Partial(_call, as_pytree(fn.func), *fn.args, **fn.keywords)
    return fn


def register_wrapper(wrapper: Function, run: Function, fn: Function) -> None:
    """Says that `wrapper(...)` is `run(fn, ...)`."""
    _wrappers[wrapper] = Partial(run, as_pytree(fn))


def _is_stateful(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


class StatefulCall:
    """NNX lets only the trace that made a module change it. So a new trace works on copies."""

    def __init__(self, fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.call = fn, args, kwargs
        self.leaves: list[Any] = []
        self.tree: Any = None
        if "flax.nnx" in sys.modules:
            self.leaves, self.tree = jax.tree.flatten((as_pytree(fn), args, kwargs), _is_stateful)
        self.objects = list(filter(_is_stateful, self.leaves))

    def run(self) -> tuple[Any, Any]:
        """Returns the result, and the variables that the call has changed."""
        if not self.objects:
            fn, args, kwargs = self.call
            return fn(*args, **kwargs), None
        nnx = sys.modules["flax.nnx"]
        copies = nnx.clone(self.objects)
        unused: Iterator[Any] = iter(copies)
        fn, args, kwargs = self.tree.unflatten(
            next(unused) if _is_stateful(x) else x for x in self.leaves
        )
        structure, state = nnx.split(copies)
        before = jax.tree.leaves(state)
        result = fn(*args, **kwargs)
        new_structure, state = nnx.split(copies)
        if new_structure != structure:
            raise ValueError("it adds attributes to a module, or changes some that are no arrays")
        old = iter(before)
        changed = [
            (path, variable)
            for path, variable in nnx.to_flat_state(state)
            if [x for x in jax.tree.leaves(variable) if x is not next(old)]
        ]
        return result, nnx.from_flat_state(changed) if changed else None

    def update(self, changes: Any) -> None:
        if changes is not None:
            sys.modules["flax.nnx"].update(self.objects, changes)
