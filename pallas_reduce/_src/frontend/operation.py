"""Compiling the library's operations, so that a repeated eager call is one dispatch."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from pallas_reduce._src import compat
from pallas_reduce._src.compat.tracers import is_staging
from pallas_reduce._src.frontend import config
from pallas_reduce._src.frontend.arguments import as_array, as_operand, static_axis, unwrapped

T = TypeVar("T")
_ARRAYS = (jax.Array, np.ndarray)


def swept(value: Any, *fixed: float) -> Any:
    """Returns a Python number as an array, so that an eager call with a new one compiles nothing.

    It is for the options that users sweep or anneal. Inside `jit` a number stays a constant, which
    makes a leaner kernel. So do the `fixed` ones, with which a formula is simpler.
    """
    if not isinstance(value, numbers.Real) or value in fixed or is_staging():
        return value
    return np.asarray(float(value))


def operation_on_logits(*names: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`operation`, where the arrays with these names may be `Logits`."""
    return functools.partial(operation, may_be_logits=names)


def operation(fn: Callable[..., T], may_be_logits: Sequence[str] = ()) -> Callable[..., T]:
    """Compiles `fn(name, *arrays, **options)`. The name is for messages, and decides nothing.

    Arrays may be None. An option is static unless it is an array; `axis` always is.
    """
    parameters = list(inspect.signature(fn).parameters)[1:]
    checks = [as_operand if argument in may_be_logits else as_array for argument in parameters]

    @functools.lru_cache(maxsize=1024)
    def compiled(name: str, backend: str, *static: tuple[str, Any]) -> Callable[..., T]:
        options = dict(static)
        if "axis" in options:
            options["axis"] = static_axis(name, options["axis"])

        def run(*arrays: Any, **traced: Any) -> T:
            given = [
                None if x is None and i else checks[i](name, parameters[i], x)
                for i, x in enumerate(arrays)
            ]
            with config.use_backend(backend):
                return fn(name, *given, **options, **traced)

        return jax.jit(compat.as_one_operation(run, name))

    def dispatch(name: str, *arrays: Any, **options: Any) -> T:
        backend = config.current_backend()
        traced = {}
        arrays = tuple(map(unwrapped, arrays))
        options = {key: unwrapped(value) for key, value in options.items()}
        try:
            call = compiled(name, backend, *options.items())
        except TypeError:  # An option is an array or a list, and has no hash.
            if "axis" in options:
                options["axis"] = static_axis(name, options["axis"])
            traced = {k: options.pop(k) for k in list(options) if isinstance(options[k], _ARRAYS)}
            for key, value in options.items():
                if not isinstance(value, Hashable):
                    raise TypeError(
                        f"{name}: {key} cannot be a {type(value).__name__}. Pass an array for"
                        " numbers, or a tuple for names."
                    ) from None
            call = compiled(name, backend, *options.items())
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
            return call(*arrays, **traced)
        # Step by step, `debug_nans` would stop at NaN and infinities that are only there as
        # fillers.
        with jax.disable_jit(False):
            return call(*arrays, **traced)

    return dispatch
