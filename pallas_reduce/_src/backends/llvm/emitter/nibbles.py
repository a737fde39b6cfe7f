"""Widening 4-bit integers to float32 with no shifts, which few of a processor's units can do.

A lane takes 16 bits, and so four values. Under an exponent that makes one of them count in ones, a
mask leaves a float that is a known power of two plus that value.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item, View
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX, Value, splat
from pallas_reduce._src.backends.llvm.kernel import NIBBLE_LANES
from pallas_reduce._src.ir import dtypes, nodes
from pallas_reduce._src.ir.dtypes import FLOAT32, UINT32
from pallas_reduce._src.ir.nodes import Node

_WORDS = NIBBLE_LANES // 4
# For each of a word's values, the power of two in whose mantissa it counts in ones.
_POWERS = (23, 19, 15, 11)
_EXPONENTS = tuple((127 + power) << 23 for power in _POWERS)
_ALL_EXPONENTS = int(np.bitwise_or.reduce(_EXPONENTS))
_ORDER = [4 * word + place for place in range(4) for word in range(_WORDS)]


@dataclasses.dataclass(frozen=True)
class NibbleItem(Item):
    """A whole vector has the first value of each word first, then each second one, and so on."""

    def order(self, width: int) -> list[int]:
        return _ORDER if width == NIBBLE_LANES else super().order(width)

    def load(self, view: View, at: Coordinates, width: int) -> Value:
        x = super().load(view, at, width)
        return x if view.is_private or width != NIBBLE_LANES else self.b.shuffle(x, _ORDER)

    def evaluate(
        self, roots: Sequence[Node], env: dict[Node, Value], at: Coordinates, width: int
    ) -> list[Value]:
        for x in nodes.walk(roots) if width == NIBBLE_LANES else ():
            if view := self._widened_by(x):
                env[x] = self._as_floats(view, at)
        return super().evaluate(roots, env, at, width)

    def _widened_by(self, x: Node) -> View | None:
        """The 4-bit integers that `x` makes floats of, if that is what it does."""
        if x.op != "convert" or x.dtype != FLOAT32:
            return None
        (source,) = x.args
        view = self.operands.get(source.args[0] if source.op == "lookup" else source)
        is_packed = view and dtypes.bits(view.dtype) == 4 and view.strides[self.last]
        return view if is_packed and dtypes.is_integer(source.dtype) else None

    def _as_floats(self, view: View, at: Coordinates) -> Value:
        b = self.b
        offset = self.offset(view.start, view.strides, at)
        words = b.read(b.at(view.base, b.lshr(offset, INDEX(1))), 0, np.dtype("u2"), _WORDS)
        bias = 8 if dtypes.is_signed(view.dtype) else 0  # Flipping a sign bit adds it.
        words = b.xor(words, splat(_ALL_EXPONENTS | bias * 0x1111, UINT32, _WORDS))
        masks = [_EXPONENTS[i // _WORDS] | 15 << 4 * (i // _WORDS) for i in range(NIBBLE_LANES)]
        starts = [2.0 ** _POWERS[i // _WORDS] + bias for i in range(NIBBLE_LANES)]
        repeated = b.shuffle(words, [i % _WORDS for i in range(NIBBLE_LANES)])
        floats = splat(0, FLOAT32, NIBBLE_LANES).type
        return b.fsub(b.bitcast(b.and_(repeated, repeated.type(masks)), floats), floats(starts))
