"""A cache, by function, that does not keep the function or what it closes over alive."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Function = Callable[..., Any]


def per_function(build: Callable[[Function], T]) -> Callable[[Function], T]:
    """Remembers `build(fn)` for as long as `fn` lives.

    `build` gets a stand-in that holds `fn` weakly. For a function that has no hash or takes no weak
    reference, it runs at every call.
    """
    built: dict[weakref.ref[Function], T] = {}

    def cached(fn: Function) -> T:
        # A bound method is a new object at each look-up, and lives as long as its instance.
        kind: Any = weakref.WeakMethod if inspect.ismethod(fn) else weakref.ref
        try:
            reference = kind(fn, lambda dead: built.pop(dead, None))
            found = built.get(reference)
        except TypeError:
            return build(fn)
        if found is None:
            found = built.setdefault(reference, build(lambda *args: reference()(*args)))
        return found

    return cached
