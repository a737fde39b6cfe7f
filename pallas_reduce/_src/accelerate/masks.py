"""Finding the floats that were made from bools, such as a one-hot row.

XLA compiles a product with such a mask as a choice between the other factor and zero. So
`one_hot * log_p` is finite where `log_p` is -inf, and programs that train today rely on that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from pallas_reduce._src.accelerate import kinds
from pallas_reduce._src.accelerate.flow import Flow
from pallas_reduce._src.compat import Atom, Equation, equations, tracers
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.jaxprs import walks

Producer = Callable[[Atom], Equation | None]


def _is_mask(atom: Atom, producer: Producer, is_given_mask: Callable[[Atom], bool]) -> bool:
    """Follows a value back as far as XLA does. `is_given_mask` answers for those from outside."""
    while eqn := producer(atom):
        if eqn.primitive.name == "convert_element_type":
            return eqn.invars[0].aval.dtype == dtypes.BOOL
        if walks.callee(eqn):
            return _returns_mask(eqn, atom, lambda x: _is_mask(x, producer, is_given_mask))
        if not (kinds.is_view(eqn) or eqn.primitive.name in ("name", "transpose")):
            return False
        atom = eqn.invars[0]
    return is_given_mask(atom)


def _returns_mask(call: Equation, result: Atom, is_mask: Callable[[Atom], bool]) -> bool:
    body = equations.opened(walks.callee(call))
    producers = {id(v): eqn for eqn in body.eqns for v in eqn.outvars}
    passed = dict(zip(map(id, body.invars), call.invars, strict=True))
    return _is_mask(
        body.outvars[call.outvars.index(result)],
        lambda x: producers.get(id(x)),
        lambda x: id(x) in passed and is_mask(passed[id(x)]),
    )


class Masks:
    """Those of one jaxpr. `arguments` says which of its arguments are masks."""

    def __init__(self, flow: Flow, arguments: Sequence[bool] = ()) -> None:
        self.flow = flow
        self.arguments = {id(v) for v, flag in zip(flow.arguments, arguments, strict=False) if flag}
        self.constants = {id(v): value for v, value in flow.constants.items()}
        self.producers_in = functools.cache(tracers.producers_in)

    def __contains__(self, atom: Atom) -> bool:
        return _is_mask(atom, self._producer, self._is_given)

    def _producer(self, atom: Atom) -> Equation | None:
        site = self.flow.producer(atom)
        return site.eqn if site else None

    def _is_given(self, atom: Atom) -> bool:
        """An argument of the accelerated function may have been made in the `jit` around it."""
        outer = tracers.staged_under(self.constants.get(id(atom)))
        if outer is None:
            return id(atom) in self.arguments
        producer = self.producers_in(tracers.trace_of(outer))
        return _is_mask(tracers.atom_of(outer), producer, lambda _: False)
