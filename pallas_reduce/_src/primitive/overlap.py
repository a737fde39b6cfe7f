"""Which results of a GPU kernel may be written over what the same kernel reads.

For `x.at[1:].set(f(x[:-1]))`, XLA hands the kernel two slices of one buffer. Some blocks would then
overwrite values that others have yet to read. A barrier on the result gives it its own buffer.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from pallas_reduce._src.primitive import aliases
from pallas_reduce._src.primitive.aliases import Aliases
from pallas_reduce._src.primitive.dataflow import Body, Buffer, Use

_ANY = "any array"


def _origins(buffers: Iterable[Buffer], links: Aliases, arguments: set[Buffer]) -> set[Hashable]:
    """Names for the arrays that these buffers may lie in.

    Arguments differ from each other. Arrays that the program makes are named by their kind and
    size, since XLA merges equal computations.
    """
    names: set[Hashable] = set()
    for x in aliases.reach(buffers, links.earlier):
        maker = x.producer
        if x in arguments:
            names.add(x)
        elif maker and maker.is_opaque and not aliases.is_write(maker):
            names.add(_ANY)
        elif maker and maker.name in aliases.FRESH:
            names.add((maker.name, x.bits))
        elif not links.earlier.get(x):
            names.add(("constant", x.bits))
    return names


def overlapping_results(body: Body, links: Aliases) -> set[Buffer]:
    """The results of calls that may be written into an array which the call also reads."""
    arguments = set(body.arguments)

    def may_read(call: Use, target: Buffer) -> bool:
        read = _origins(call.operands, links, arguments)
        written = _origins([target], links, arguments)
        return _ANY in read | written or not read.isdisjoint(written)

    return {
        y
        for write in filter(aliases.is_write, body.all_uses())
        for y in aliases.reach([aliases.update_of(write)], links.whole_earlier)
        if y.producer and y.producer.name == "row_map" and may_read(y.producer, write.operands[0])
    }
