"""Reading how XLA has cut a call's arrays over devices, with no mesh to go by.

The partitioner tells a callback only which device holds which tile. Any mesh can be written as one
whose axes have prime sizes, so the layout is looked for among those.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from jax.sharding import AbstractMesh

from pallas_reduce._src import compat
from pallas_reduce._src.compat import partitioner
from pallas_reduce._src.compat.partitioner import HloSharding
from pallas_reduce._src.plan.problem import Shape
from pallas_reduce._src.primitive.call import Call, Names, mesh_axes

Axes = list[tuple[Any, int]]


@dataclasses.dataclass(frozen=True)
class Devices:
    """The program's mesh axes with their sizes. XLA cuts over those that are not `manual`."""

    axes: tuple[tuple[Hashable, int], ...]
    manual: tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """`spec` has, for each dimension of a call's space, the axes of `free` that it is cut over.

    `whole` has the Manual axes too.
    """

    whole: AbstractMesh
    free: AbstractMesh
    spec: tuple[Names, ...]

    def sharding_of(self, call: Call, seen: compat.Aval, shape: Shape) -> HloSharding:
        spec = call.spec_of(seen, shape, self.spec, self.free.shape)
        return partitioner.encode(self.free, mesh_axes(spec, len(shape)))


def _primes(n: int) -> list[int]:
    first = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [first, *_primes(n // first)] if first else []


def _orders(factors: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Each distinct order once."""
    if not factors:
        yield ()
    for first in dict.fromkeys(factors):
        rest = list(factors)
        rest.remove(first)
        yield from ((first, *order) for order in _orders(rest))


def _prime_meshes(devices: Devices) -> Iterator[tuple[AbstractMesh, AbstractMesh]]:
    """Each way to write the mesh: with all axes, and with those that are left to XLA."""

    def ways(name: Hashable, size: int) -> list[Axes]:
        if name in devices.manual:
            return [[(name, size)]]
        return [[(f"{name}/{i}", p) for i, p in enumerate(o)] for o in _orders(_primes(size))]

    def mesh(axes: Axes) -> AbstractMesh:
        return AbstractMesh(tuple(size for _, size in axes), tuple(name for name, _ in axes))

    for parts in itertools.product(*itertools.starmap(ways, devices.axes)):
        axes = list(itertools.chain(*parts))
        yield mesh(axes), mesh([axis for axis in axes if axis[0] not in devices.manual])


def _spec_on(mesh: AbstractMesh, sharding: HloSharding, rank: int) -> list[Names] | None:
    """None unless the spec gives back this very sharding, with each tile on the same device."""
    guess = partitioner.decode(mesh, sharding)
    if guess is None:
        return None
    spec = mesh_axes(tuple(guess), rank)
    return spec if not any(spec) or partitioner.encode(mesh, spec) == sharding else None


def _merged(space: Shape, shapes: Sequence[Shape], specs: Sequence[list[Names]]) -> list[Names]:
    """The largest arrays decide, results first. A mesh axis is used once."""
    spec: list[Names] = [()] * len(space)
    for i in sorted(reversed(range(len(shapes))), key=lambda i: -math.prod(shapes[i])):
        for d, names in enumerate(specs[i]):
            if not spec[d] and set(names).isdisjoint(itertools.chain(*spec)):
                spec[d] = names
        if shapes[i] == space:
            break
    return spec


def found_layout(
    call: Call, devices: Devices, shapes: Sequence[Shape], shardings: Sequence[HloSharding]
) -> Layout | None:
    """The layout that suits these arrays best, or None if their shardings fit no one mesh."""
    for whole, free in _prime_meshes(devices):
        specs = [_spec_on(free, sharding, call.space.ndim) for sharding in shardings]
        known = [spec for spec in specs if spec is not None]
        if len(known) == len(specs):
            return Layout(whole, free, tuple(_merged(call.space.shape, shapes, known)))
    return None


def uncut(call: Call, devices: Devices) -> Layout:
    """Every device does all of the call."""
    return Layout(*next(_prime_meshes(devices)), ((),) * call.space.ndim)


def safe_part(call: Call, layout: Layout) -> Layout:
    """The layout without the cuts that a kernel's share cannot have."""
    sizes = layout.free.shape
    spec = [
        names if size % math.prod(sizes[name] for name in names) == 0 else ()
        for size, names in zip(call.space.shape, layout.spec, strict=True)
    ]
    # Under Manual axes XLA renumbers the other devices, and does not say how. A collective over
    # some of them would then silently join the wrong ones. One over all of them is still right.
    is_renumbered = layout.whole != layout.free
    if is_renumbered or call.program.flattened.constant_rows:
        spec = [() if d in call.axes else names for d, names in enumerate(spec)]
    sums = [{name for d in dims for name in spec[d]} for dims in call.summed]
    if is_renumbered and any(names not in (set(), set(sizes)) for names in sums):
        spec = [() if any(d in dims for dims in call.summed) else n for d, n in enumerate(spec)]
    return dataclasses.replace(layout, spec=tuple(spec))
