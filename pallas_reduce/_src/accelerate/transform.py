"""The `accelerate` transformation."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from pallas_reduce._src import compat, config, modules
from pallas_reduce._src.accelerate import rewrite
from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.compat import equations

P = ParamSpec("P")
T = TypeVar("T")

_WRONG_ORDER = (
    "it is already differentiated, at least in part, and that part is left alone. Differentiate"
    " afterwards: jax.grad(pr.accelerate(fn))."
)


class _Trace:
    """A call as a jaxpr. Its arguments are closed over, so they may be anything."""

    def __init__(self, call: modules.StatefulCall) -> None:
        traces = []
        self.tree: Any = None

        def arrays() -> list[jax.Array]:
            traces.append(equations.current_trace())
            leaves, self.tree = jax.tree.flatten(call.run())
            self.is_array = [isinstance(y, jax.Array) for y in leaves]
            self.others = [y for y in leaves if not isinstance(y, jax.Array)]
            return [y for y in leaves if isinstance(y, jax.Array)]

        self.jaxpr: compat.Jaxpr = jax.make_jaxpr(arrays)()
        if any(equations.rule_holds_tracer(eqn, *traces) for eqn in self.jaxpr.jaxpr.eqns):
            raise ValueError("a custom derivative rule closes over a value that it computes")

    def run(self, jaxpr: compat.Jaxpr) -> Any:
        arrays = iter(jaxpr_as_fun(jaxpr)())
        others = iter(self.others)
        return self.tree.unflatten(next(arrays if flag else others) for flag in self.is_array)


def _run(warn: Callable[[str], None], fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if config.current_backend() == FALLBACK.name:
        return fn(*args, **kwargs)
    try:
        call = modules.StatefulCall(fn, args, kwargs)
        trace = _Trace(call)
        found = rewrite.rewrite_call(trace.jaxpr)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    else:
        if found.has_derivatives:
            warn(_WRONG_ORDER)
        result, changes = trace.run(found.jaxpr)
        call.update(changes)
        return result
    # If the fault is the function's own, this raises it as if we were not here.
    result = fn(*args, **kwargs)
    warn(f"it runs as it is written, since it cannot be traced and rewritten ({cause}).")
    return result


def accelerate(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, with each cluster of reductions and their elementwise neighbours as one fused call.

    It takes any function that JAX can run, with any arguments and results, and leaves alone what
    does not fit or would not gain. Put it inside `jax.grad` and `jax.jit`. Outside `jit`, every
    call traces `fn` again.

    Structure, shapes, dtypes, shardings, effects, random bits and custom derivatives stay as they
    are. Within a cluster, sums may run in another order, and 16-bit arithmetic runs in float32.
    Explicit casts still round. `explain` shows what became of each reduction.

    >>> def loss(x, w):
    ...     return (jax.nn.softmax(x * 0.5) @ w).sum()
    >>> step = jax.value_and_grad(pr.accelerate(loss))
    >>> len(pr.explain(step, jnp.ones((8, 64)), jnp.ones((64, 4))))  # Forward and backward.
    2
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn must be a function, but is a {type(fn).__name__}.")
    name = getattr(fn, "__name__", type(fn).__name__)
    said: set[str] = set()

    def warn(message: str) -> None:
        if message not in said:
            said.add(message)
            warnings.warn(f"accelerate({name}): {message}", stacklevel=4)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        return _run(warn, fn, *args, **kwargs)

    modules.register_wrapper(accelerated, functools.partial(_run, warn), fn)
    return accelerated
