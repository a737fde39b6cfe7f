"""The whole program that is being lowered, as buffers and the equations that read them.

Calls such as `jit` are inlined, and a reshape is the same buffer, as they are for XLA.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.extend.core import Literal, jaxprs_in_params

from pallas_reduce._src import compat
from pallas_reduce._src.compat import equations
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.jaxprs import names, walks
from pallas_reduce._src.primitive.call import mesh_axes


def local_shape(aval: compat.Aval) -> tuple[int, ...]:
    """The shape of one device's share."""
    cuts = mesh_axes(compat.mesh_axes_of(aval.sharding.spec), aval.ndim)
    devices = (math.prod(aval.sharding.mesh.shape[name] for name in axes) for axes in cuts)
    return tuple(size // count for size, count in zip(aval.shape, devices, strict=True))


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array of the program, or of one run through a loop's body.

    Attributes:
      is_donated: whether it is an argument or a loop's carry, whose memory is free for a result.
      heir: the result that must end up in that memory, or None if XLA may choose.
      is_returned: whether it is a result of the program, or of the body that it belongs to.
      is_heir: whether it must end up in the memory of a donated buffer.
    """

    aval: compat.Aval
    producer: Use | None = None
    readers: list[Use] = dataclasses.field(default_factory=list)
    is_donated: bool = False
    heir: Buffer | None = None
    is_returned: bool = False
    is_heir: bool = False

    @functools.cached_property
    def size(self) -> int:
        """The values in one device's share, or 0 for a token or a reference."""
        is_array = isinstance(self.aval, jax.core.ShapedArray)
        return math.prod(local_shape(self.aval)) if is_array else 0

    @functools.cached_property
    def bits(self) -> int:
        if compat.is_numeric_array(self.aval):
            return self.size * dtypes.bits(self.aval.dtype)
        return self.size and self.size * 8 * self.aval.dtype.itemsize  # Random keys.


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """The whole program, a loop's body or a branch."""

    arguments: list[Buffer]
    uses: list[Use]
    results: list[Buffer]

    def all_uses(self) -> Iterator[Use]:
        """Its own, and those in its loops and branches."""
        for use in self.uses:
            yield use
            for inner in use.bodies:
                yield from inner.all_uses()


@dataclasses.dataclass(eq=False)
class Use:
    """One application of an equation. `position` is its place in its body."""

    eqn: compat.Equation
    position: int
    operands: list[Buffer]
    results: list[Buffer] = dataclasses.field(default_factory=list)
    bodies: list[Body] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def unentered(self) -> list[compat.Jaxpr]:
        """Its inner jaxprs, if it is of a kind that is not followed here, such as `custom_vmap`."""
        return [] if self.bodies else list(jaxprs_in_params(self.eqn.params))

    @functools.cached_property
    def is_opaque(self) -> bool:
        """Whether it may do anything with its operands, such as slice them or write into them."""
        return (
            self.name == "head" or equations.is_foreign(self.eqn.primitive) or bool(self.unentered)
        )

    def depends_on(self, earlier: set[Use]) -> bool:
        """Whether all of `earlier` must have run before this can."""
        first = min((other.position for other in earlier), default=self.position)
        reached: set[Use] = set()
        pending = [self]
        while pending and not earlier <= reached:
            for operand in pending.pop().operands:
                producer = operand.producer
                if producer and producer.position >= first and producer not in reached:
                    reached.add(producer)
                    pending.append(producer)
        return earlier <= reached


def _carries(eqn: compat.Equation, inner: compat.Jaxpr) -> dict[int, int]:
    """For a loop's body, the result that takes the place of each carried argument."""
    if eqn.primitive.name == "scan":
        first, count = compat.scan_carry(eqn)
    elif eqn.primitive.name == "while" and inner is eqn.params["body_jaxpr"].jaxpr:
        first = eqn.params["body_nconsts"]
        count = len(inner.outvars)
    else:
        return {}
    return {first + i: i for i in range(count)}


def _results_of(use: Use) -> list[Buffer]:
    buffers = [Buffer(v.aval, use) for v in use.eqn.outvars]
    if use.name != "row_map":
        return buffers
    # A kernel writes equal results once, such as the gradients of both terms of a sum.
    params = use.eqn.params
    flat = params["program"].flattened
    values = [
        (y if part.is_whole else part, params["summed"][part.array])
        for y, part in zip(flat.graph.outputs, flat.packing.outputs, strict=True)
        if part.index == 0
    ]
    return [buffers[values.index(value)] for value in values]


def _inline(jaxpr: compat.Jaxpr, arguments: Sequence[Buffer], uses: list[Use]) -> list[Buffer]:
    """Appends the jaxpr's equations to `uses`, and returns its results."""
    buffers = {v: Buffer(v.aval) for v in jaxpr.constvars}
    buffers.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: compat.Atom) -> Buffer:
        return Buffer(atom.aval) if isinstance(atom, Literal) else buffers[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if callee := walks.callee(eqn):
            results = _inline(equations.opened(callee), operands, uses)
        elif walks.is_view(eqn) or eqn.primitive.name == "name":
            results = operands[:1]
        else:
            use = Use(eqn, len(uses), operands)
            uses.append(use)
            for operand in operands:
                operand.readers.append(use)
            results = use.results = _results_of(use)
            if eqn.primitive.name in names.CONTROL_FLOW:
                inner = jaxprs_in_params(eqn.params)
                use.bodies = [body_of(branch, _carries(eqn, branch)) for branch in inner]
        buffers.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def body_of(jaxpr: compat.Jaxpr, donated: Mapping[int, int | None]) -> Body:
    """`donated` maps the index of an argument to that of its heir, if it has one."""
    arguments = [Buffer(v.aval) for v in jaxpr.invars]
    uses: list[Use] = []
    results = _inline(jaxpr, arguments, uses)
    for result in results:
        result.is_returned = True
    for i, j in donated.items():
        arguments[i].is_donated = True
        if j is not None:
            arguments[i].heir = results[j]
            results[j].is_heir = True
    return Body(arguments, uses, results)
