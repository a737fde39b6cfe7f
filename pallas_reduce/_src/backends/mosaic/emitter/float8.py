"""Floats of 8 and 4 bits to and from words. From Ada on, GPUs convert pairs of the former."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pallas_reduce._src.backends.mosaic.emitter import evaluate, instructions, values, words
from pallas_reduce._src.backends.mosaic.emitter.values import Value, constant
from pallas_reduce._src.backends.mosaic.emitter.words import Words
from pallas_reduce._src.ir import float8
from pallas_reduce._src.ir.dtypes import FLOAT16, FLOAT32, INT32
from pallas_reduce._src.ir.nodes import Node

_NAMES = {float8.E4M3: "e4m3", float8.E5M2: "e5m2"}
# Each is the least float32 that `astype` no longer rounds to the largest finite value.
_TOO_LARGE = {
    float8.E4M3: float(np.nextafter(np.float32(464), np.float32(512))),
    float8.E5M2: 61440.0,
}


def _formula(argument: Node, result: Node, x: Value) -> Value:
    return evaluate.evaluate([result], {argument: [x]})[0][0]


def element(packet: Words, i: int, dtype: np.dtype, *, has_instructions: bool) -> Value:
    if dtype == float8.E2M1:
        # With the fields at the bottom of a float32's, only the bias differs, for subnormals too.
        signed = values.bitcast(packet[i // 8] << (28 - i % 8 * 4), INT32) >> 6
        return values.bitcast(signed & -0x7E400000, FLOAT32) * 2.0**126
    word = packet[i // 4]
    if not has_instructions or dtype not in _NAMES:
        return _formula(*float8.decoder(dtype), (word >> (i % 4 * 8)) & 0xFF)
    halves = instructions.widen_pair(word >> (i % 4 // 2 * 16), _NAMES[dtype])
    return words.element([halves], i % 2, FLOAT16)


def _word_of(elements: Sequence[Value], dtype: np.dtype) -> Value:
    """The instruction saturates. The next byte up is NaN or infinity, which `astype` gives."""
    padded = [*elements, *[constant(0, FLOAT32)] * 3][:4]
    word = instructions.round_four(padded, _NAMES[dtype])
    for i, x in enumerate(elements):
        overflows = values.apply("abs", x) >= _TOO_LARGE[dtype]
        word = values.select(overflows, word + (1 << 8 * i), word)
    return word


def pack(elements: Sequence[Value], dtype: np.dtype, *, has_instructions: bool) -> Words:
    if has_instructions and dtype in _NAMES:
        return [_word_of(elements[at : at + 4], dtype) for at in range(0, len(elements), 4)]
    return words.join([[_formula(*float8.encoder(dtype), x)] for x in elements], 8)
