"""One way to run a user's step: compiled, and callable again and again on the same arguments."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pallas_reduce._src import compat
from pallas_reduce._src.compare import device_memory, errors
from pallas_reduce._src.compat import equations
from pallas_reduce._src.explain import step_tracing
from pallas_reduce._src.frontend import config
from pallas_reduce._src.jaxprs.evaluation import those_where


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text


def _on_the_device(x: Any) -> jax.Array:
    """Otherwise each timed call would copy a NumPy array there."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def _donated(jaxpr: compat.Jaxpr) -> list[int]:
    """The arguments that a jitted step donates. Only an outermost `jit` really does so."""
    inner = equations.opened(jaxpr)
    calls = (eqn for eqn in inner.eqns if eqn.primitive.name == "jit")
    donated = {
        id(x) for eqn in calls for x in those_where(eqn.params["donated_invars"], eqn.invars)
    }
    return [i for i, v in enumerate(inner.invars) if id(v) in donated]


class Contender:
    """A step under one back end. It never changes the arguments, nor gives them away."""

    def __init__(
        self, backend: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.fits = True
        self.temporary_bytes: int | None = None
        self.samples: list[float] = []
        fn, options = compat.without_compiler_options(fn)
        start = time.perf_counter()
        with config.use_backend(backend):
            self.step = step_tracing.trace(fn, args, kwargs)
            self.arguments = [_on_the_device(x) for x in self.step.arguments]
            self.donated = _donated(self.step.whole)
            run = jaxpr_as_fun(self.step.whole)
            jitted = jax.jit(run, donate_argnums=self.donated, compiler_options=options or None)
            compiled = self._if_it_fits(lambda: jitted.lower(*self.arguments).compile())
        self.compile_seconds = time.perf_counter() - start
        self.compiled = compiled
        if compiled and (memory := compiled.memory_analysis()):
            self.temporary_bytes = memory.temp_size_in_bytes
            needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
            sharing = self.step.devices if jax.default_backend() == "cpu" else 1
            # Processes must all run a step or all skip it, and their free memory differs.
            self.fits = jax.process_count() > 1 or needed * sharing <= device_memory.free_bytes()

    def _if_it_fits(self, work: Callable[[], Any]) -> Any:
        try:
            return work() if self.fits else None
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            self.fits = False
            return None

    def _timed(self, calls: int) -> tuple[float, Sequence[jax.Array]]:
        """Queues some calls. The copies that they consume are made before the clock starts."""
        given = list(enumerate(self.arguments))
        queue = [[jnp.copy(x) if i in self.donated else x for i, x in given] for _ in range(calls)]
        jax.block_until_ready(queue)
        start = time.perf_counter()
        for arguments in queue:
            results = self.compiled(*arguments)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls, results

    def results(self) -> dict[str, np.ndarray] | None:
        """Runs it once. Returns each result by its name, or None if it does not fit in memory."""
        found = self._if_it_fits(lambda: list(map(errors.on_the_host, self._timed(1)[1])))
        return None if found is None else dict(zip(self.step.names, found, strict=True))

    def take_sample(self, calls: int) -> None:
        self._if_it_fits(lambda: self.samples.append(self._timed(calls)[0]))
