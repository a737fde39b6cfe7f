"""From a translated cluster to the one equation that takes its place."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, jaxpr_as_fun

from pallas_reduce._src import compat
from pallas_reduce._src.accelerate import recipes, two_forms
from pallas_reduce._src.accelerate.flow import in_order
from pallas_reduce._src.accelerate.recipes import Recipe
from pallas_reduce._src.accelerate.remarks import CLUSTER
from pallas_reduce._src.accelerate.spaces import Space, View, spanned
from pallas_reduce._src.accelerate.translation import Translation
from pallas_reduce._src.compat import Equation, equations, rules
from pallas_reduce._src.frontend import config
from pallas_reduce._src.frontend.map_rows import map_rows

Function = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True)
class _Array:
    aval: compat.Aval
    view: View


@dataclasses.dataclass(frozen=True)
class _Cluster:
    """Equal for the clusters of equal layers.

    Attributes:
      order: the space's dimensions, as the call has them.
      passed_through: the operands that are returned too, after the results. Later readers take
        those. For `x + f(norm(x))`, the backward kernel then adds the two cotangents of `x` itself.
      with_barriers: the results that get an optimization barrier. A kernel's result is flat in
        memory. If XLA saw that, it would merge the matrix products that read it in another way than
        in the original program, and could fuse their readers far worse.
    """

    recipe: Recipe
    space: Space
    order: tuple[int, ...]
    operands: tuple[_Array, ...]
    results: tuple[_Array, ...]
    passed_through: tuple[int, ...]
    with_barriers: tuple[int, ...]
    backend: str

    def _into_the_space(self, x: Array, view: View) -> Array:
        dims = spanned(view)
        wanted = [d for d in self.order if d in dims]
        shape = self.space.of_value(x.shape, view).shape
        if list(dims) != wanted:
            x = x.reshape([shape[d] for d in dims]).transpose(list(map(dims.index, wanted)))
        return x.reshape([shape[d] if d in dims else 1 for d in self.order])

    def _out_of_the_space(self, y: Array, array: _Array) -> Array:
        dims = spanned(array.view)
        given = [d for d in self.order if d in dims]
        if list(dims) != given:
            shape = self.space.of_value(array.aval.shape, array.view).shape
            y = y.reshape([shape[d] for d in given]).transpose(list(map(given.index, dims)))
        sharding = array.aval.sharding
        is_explicit = bool(sharding.mesh.explicit_axes)
        return jnp.reshape(y, array.aval.shape, out_sharding=sharding if is_explicit else None)

    def run(self, operands: Sequence[Array]) -> list[Array]:
        """The results, and then copies of the operands that are passed through."""

        def row(*rows: Array) -> list[Array]:
            return [*recipes.follow(self.recipe, rows), *(rows[i] for i in self.passed_through)]

        axes = tuple(i for i, d in enumerate(self.order) if self.space.is_reduced[d])
        with config.use_backend(self.backend), compat.unchecked_types():
            pairs = zip(operands, self.operands, strict=True)
            results = map_rows(
                CLUSTER, row, [self._into_the_space(x, a.view) for x, a in pairs], axes
            )
            arrays = [*self.results, *(self.operands[i] for i in self.passed_through)]
            results = [self._out_of_the_space(*pair) for pair in zip(results, arrays, strict=True)]
        return [
            lax.optimization_barrier(y) if i in self.with_barriers else y
            for i, y in enumerate(results)
        ]


@dataclasses.dataclass
class _Traces:
    """What has been traced for a cluster. Equal clusters share it, so JAX's caches see it once."""

    fused: compat.Jaxpr | None = None
    call: Equation | None = None


@functools.lru_cache(maxsize=256)
def _traces_of(cluster: _Cluster, context: object) -> _Traces:
    return _Traces()


def _function(cluster: _Cluster, traces: _Traces, undifferentiated: Function | None) -> Function:
    """`undifferentiated` computes the results wherever no derivative is taken."""

    def run(*operands: Array) -> list[Array]:
        return cluster.run(operands)

    def with_two_forms(*operands: Array) -> list[Array]:
        fused = traces.fused = traces.fused or jax.make_jaxpr(run)(*operands)

        def without_copies(*operands: Array) -> list[Array]:
            results = (undifferentiated or jaxpr_as_fun(fused))(*operands)
            passed = (operands[i] for i in cluster.passed_through)
            return [*results[: len(cluster.results)], *passed]

        plain = jax.make_jaxpr(without_copies)(*operands)
        plain, _ = rules.pruned(plain, [True] * len(plain.out_avals), [True] * len(operands))
        return two_forms.call(plain, fused, operands)

    return with_two_forms if cluster.passed_through or undifferentiated else run


def _traced(cluster: _Cluster, beside: Equation, function: Function) -> Equation:
    def accelerated(*operands: Array) -> list[Array]:
        return function(*operands)

    avals = [x.aval for x in cluster.operands]
    with equations.tracing_like(beside, avals) as make_jaxpr:
        (eqn,) = make_jaxpr(lambda *xs: jax.jit(accelerated)(*xs))(*avals).jaxpr.eqns
    wanted = [*(y.aval for y in cluster.results), *(avals[i] for i in cluster.passed_through)]
    if (got := [v.aval for v in eqn.outvars]) != wanted or len(eqn.invars) != len(avals):
        raise TypeError(f"its results would have the types {got}")
    return eqn


def _as_written(found: Translation) -> Function:
    eqns = [site.eqn for site in in_order(found.sites)]
    given = [x.atom for x in found.operands]
    wanted = [y.atom for y in found.results]

    def evaluate(*operands: Array) -> list[Array]:
        values = dict(zip(map(id, given), operands, strict=True))
        for eqn in eqns:
            args = [x.val if isinstance(x, Literal) else values[id(x)] for x in eqn.invars]
            values.update(zip(map(id, eqn.outvars), compat.rebind(eqn, args), strict=True))
        return [values[id(y)] for y in wanted]

    return evaluate


def equation_for(
    found: Translation,
    order: tuple[int, ...],
    passed_through: Sequence[int],
    with_barriers: Sequence[int],
    seed: Equation,
    *,
    only_derivatives: bool,
) -> Equation:
    """It has yet to be given its variables."""
    cluster = _Cluster(
        found.recipe,
        found.space,
        order,
        tuple(_Array(x.atom.aval, x.view) for x in found.operands),
        tuple(_Array(y.atom.aval, y.view) for y in found.results),
        tuple(passed_through),
        tuple(with_barriers),
        config.current_backend(),
    )
    context = equations.context_of(seed), jax.dtypes.canonicalize_dtype(np.int64)
    traces = _traces_of(cluster, context)
    if only_derivatives:
        return _traced(cluster, seed, _function(cluster, traces, _as_written(found)))
    traces.call = traces.call or _traced(cluster, seed, _function(cluster, traces, None))
    return traces.call
