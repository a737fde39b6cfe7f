"""Seeing a function together with the modules that it is bound to."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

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
