"""The `head` primitive, with its rules for differentiation, batching and dead code."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, mlir

from pallas_reduce._src import compat
from pallas_reduce._src.compat import rules
from pallas_reduce._src.head import lowering
from pallas_reduce._src.head.call import TOKEN_LABELS, Head, Read, Write
from pallas_reduce._src.jaxprs.evaluation import interleave, negate, those_where
from pallas_reduce._src.primitive import definition
from pallas_reduce._src.program import derivatives
from pallas_reduce._src.program.fold import zero_tangent

head_p = definition.define("head", lambda params: params["head"].program)


def apply(head: Head, operands: Sequence[Any], **changes: Any) -> list[Array]:
    """Operands that nothing reads are left out, so they need not be arrays."""
    head = dataclasses.replace(head, **changes)
    if not head.writes:
        return []
    head, is_needed = head.pruned()
    return head_p.bind(*those_where(is_needed, operands), head=head)


def with_cleared(head: Head, operands: Sequence[Any]) -> tuple[Head, list[Any], dict[int, int]]:
    """Appends a finite copy of each `cleared` operand, and maps its index to that of the copy."""
    originals = sorted(head.cleared)
    copies = [jnp.where(jnp.isfinite(operands[i]), operands[i], 0) for i in originals]
    wider = dataclasses.replace(head, dims=head.dims + tuple(head.dims[i] for i in originals))
    return wider, [*operands, *copies], {i: j for j, i in enumerate(originals, len(operands))}


def _tangent_of(read: Read, moves: Sequence[bool], copies: Mapping[int, int]) -> Read:
    """The product rule. The tangent of operand `i` is operand `len(moves) + i`."""
    return tuple(
        tuple(len(moves) + i if j == moving else copies.get(i, i) for j, i in enumerate(term))
        for term in read
        for moving in range(len(term))
        if moves[term[moving]]
    )


def _head_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, head: Head) -> Any:
    """One head gives the results and per-token statistics, and a second one is linear."""
    moves = definition.are_nonzero(tangents)
    moving = tuple(any(moves[i] for term in read for i in term) for read in head.reads)
    is_product = tuple(any(len(term) > 1 for term in read) for read in head.reads)
    parts = derivatives.linearize_in_chunks(head.program, moving, is_product)

    count = len(head.program.closed.out_avals)
    statistics = enumerate(parts.forward.closed.out_avals[count:], count)
    saving = tuple(Write(k, head.tokens, aval.dtype) for k, aval in statistics)
    both = apply(head, primals, program=parts.forward, writes=head.writes + saving)
    results = both[: len(head.writes)]
    saved = both[len(head.writes) :]

    wider = dataclasses.replace(head, dims=head.dims * 2 + (head.tokens,) * len(saved))
    wider, operands, copies = with_cleared(wider, [*primals, *tangents, *saved])
    moved_reads = [_tangent_of(read, moves, copies) for read in head.reads]
    saved_reads = [((2 * len(primals) + i,),) for i in range(len(saved))]
    at_hand = [*head.reads, *[()] * count, *saved_reads]
    reads = (*(at_hand[i] for i in parts.residuals), *filter(None, moved_reads))
    varies = [parts.varies[write.result] for write in head.writes]
    writes = tuple(
        dataclasses.replace(write, result=sum(parts.varies[: write.result]))
        for write in those_where(varies, head.writes)
    )
    moved = apply(wider, operands, program=parts.linear, reads=reads, writes=writes)
    dots = interleave(varies, moved, map(zero_tangent, those_where(negate(varies), results)))

    # From the second order on, the matrix that multiplies a result moves too.
    turned = {
        j: dataclasses.replace(write, partner=len(primals) + write.partner)
        for j, write in enumerate(head.writes)
        if write.partner is not None and moves[write.partner]
    }
    more = apply(wider, operands, writes=tuple(turned.values()))
    for j, dot in zip(turned, more, strict=True):
        dots[j] = ad.add_tangents(dots[j], dot)
    return results, dots


def _gradient_write(
    head: Head, operands: Sequence[Any], i: int, result: int, partner: int | None
) -> Write:
    """The write that has the type of a gradient of operand `i`."""
    x = operands[i]
    aval = x.aval if ad.is_undefined_primal(x) else jax.typeof(x)
    spec = aval.sharding.spec  # From jax 0.12 on, an undefined primal has its cotangent's type.
    scattered = head.scattered(head.dims[i], aval)
    return Write(
        result, head.dims[i], aval.dtype, partner, scattered, spec.reduced | spec.unreduced
    )


def gradient_writes(
    head: Head, operands: Sequence[Any], is_wanted: Sequence[bool], reads: dict[int, Read]
) -> Iterator[tuple[int, Write]]:
    """Each wanted operand's index, with a term of its gradient.

    `reads` has inputs of the program, under the index of the result that is their cotangent.
    """
    for result, read in reads.items():
        for term in read:
            for i in filter(is_wanted.__getitem__, term):
                partner = next((j for j in term if j != i), None)
                yield i, _gradient_write(head, operands, i, result, partner)


def _head_transpose(cotangents: Sequence[Any], *operands: Any, head: Head) -> list[Any]:
    """A head is linear either in inputs of its program, or in the partners of its writes."""
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    given = [*operands, *cotangents]
    wider = dataclasses.replace(head, dims=head.dims + tuple(write.dims for write in head.writes))
    seeds = {
        len(operands) + j: write
        for j, write in enumerate(head.writes)
        if not isinstance(cotangents[j], ad.Zero)
    }
    is_input = tuple(any(is_linear[i] for term in read for i in term) for read in head.reads)
    if seeds and any(is_input):
        pulled: list[Read] = [()] * len(head.program.closed.out_avals)
        for j, write in seeds.items():
            pulled[write.result] += ((j,) if write.partner is None else (j, write.partner),)
        has_cotangent = tuple(map(bool, pulled))
        wider = dataclasses.replace(
            wider,
            program=derivatives.transpose(head.program, is_input, has_cotangent),
            reads=(*those_where(negate(is_input), head.reads), *filter(None, pulled)),
        )
        # The cotangent of any other input is zero, and not worth a product.
        _, is_reached = derivatives.prune(head.program, has_cotangent)
        pairs = those_where(is_input, zip(head.reads, is_reached, strict=True))
        inputs = {k: read for k, (read, reached) in enumerate(pairs) if reached}
        terms = list(gradient_writes(head, operands, is_linear, inputs))
    else:
        terms = [
            (i, _gradient_write(head, operands, i, write.result, j))
            for j, write in seeds.items()
            if (i := write.partner) is not None and is_linear[i]
        ]
    gradients: list[Any] = [None] * len(operands)
    results = apply(wider, given, writes=tuple(write for _, write in terms))
    for (i, _), y in zip(terms, results, strict=True):
        gradients[i] = y if gradients[i] is None else gradients[i] + y
    return gradients


def _head_batch(
    axis_data: Any, operands: Sequence[Array], places: Sequence[Any], *, head: Head
) -> Any:
    """A mapped axis is one more label, of tokens or of weights. No operand is moved."""
    if all(d is None for d in places):
        return apply(head, operands), [None] * len(head.writes)
    new = next(label for label in TOKEN_LABELS if label not in head.labels)
    pairs = zip(head.dims, places, strict=True)
    results = apply(
        head,
        operands,
        dims=tuple(dims if d is None else dims[:d] + new + dims[d:] for dims, d in pairs),
        writes=tuple(dataclasses.replace(write, dims=new + write.dims) for write in head.writes),
        labels=new + head.labels,
        space=compat.insert_mapped_axis(head.space, 0, axis_data),
    )
    return results, [0] * len(results)


def _head_dce(used: list[bool], eqn: compat.Equation) -> tuple[list[bool], compat.Equation]:
    if not any(used):
        return [False] * len(eqn.invars), None
    head = eqn.params["head"]
    head, needed = dataclasses.replace(head, writes=tuple(those_where(used, head.writes))).pruned()
    return definition.narrowed(eqn, needed, used, head=head)


head_p.def_abstract_eval(lambda *avals, head: head.result_types(avals))
ad.primitive_jvps[head_p] = _head_jvp
ad.primitive_transposes[head_p] = _head_transpose
rules.register_batching(head_p, _head_batch)
rules.register_dce(head_p, _head_dce)
rules.expand_early(
    head_p,
    when=lambda params: any(write.unreduced for write in params["head"].writes),
    expand=lambda *xs, head: lowering.run(head, *xs),
)
mlir.register_lowering(head_p, lowering.lower)
