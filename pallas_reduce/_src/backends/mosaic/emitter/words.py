"""Values to and from the 32-bit words that memory and shuffles move."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np

from pallas_reduce._src.backends.mosaic.emitter import instructions, values
from pallas_reduce._src.backends.mosaic.emitter.values import Value, bitcast, constant, convert
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT32, UINT64

Words = list[Value]


def _small_integer_as_float(word: Value, at: int, dtype: np.dtype) -> Value:
    """Splices the bits into a float's mantissa and subtracts the rest: two instructions."""
    bits = dtypes.bits(dtype)
    word = word >> (at // 16 * 16)
    at = at % 16
    bias = 1 << (bits - 1) if dtypes.is_signed(dtype) else 0
    spliced = instructions.mask_and_flip(
        word, ((1 << bits) - 1) << at, (150 - at) << 23 | bias << at
    )
    return bitcast(spliced, FLOAT32) - (2.0 ** (23 - at) + bias)


def element(words: Sequence[Value], i: int, dtype: np.dtype) -> Value:
    """Element `i` of packed words, widened to its register type."""
    bits = dtypes.bits(dtype)
    word = words[i * bits // 32]
    at = i * bits % 32
    if bits == 64:
        return bitcast(convert(word, UINT64) | (convert(words[2 * i + 1], UINT64) << 32), dtype)
    if bits == 32:
        return bitcast(word, dtype)
    if dtype == BOOL:
        return values.apply("ne", word & (0xFF << at), 0)
    if dtype == BFLOAT16:
        return bitcast(word & 0xFFFF0000 if at else word << 16, FLOAT32)
    if dtype == FLOAT16:
        return convert(bitcast(convert(word >> at, np.dtype("uint16")), FLOAT16), FLOAT32)
    wide = (bitcast(word, dtypes.widen(dtype)) << (32 - bits - at)) >> (32 - bits)
    return dataclasses.replace(wide, as_float=lambda: _small_integer_as_float(word, at, dtype))


def join(parts: Sequence[Words], bits: int) -> Words:
    """Packs elements that each have words of their own, with zeros in the unused bits."""
    if bits >= 32:
        return [word for part in parts for word in part]
    per_word = 32 // bits
    groups = (parts[at : at + per_word] for at in range(0, len(parts), per_word))
    return [
        functools.reduce(operator.or_, (part[0] << (i * bits) for i, part in enumerate(group)))
        for group in groups
    ]


def part(words: Sequence[Value], i: int, bits: int) -> Words:
    """Element `i` in the low bits of words of its own."""
    first = i * bits // 32
    return list(words[first : first + 2]) if bits == 64 else [words[first] >> (i * bits % 32)]


def pack(elements: Sequence[Value], dtype: np.dtype) -> Words:
    """Rounds register values to `dtype`, and packs them."""
    bits = dtypes.bits(dtype)
    if dtype in (BFLOAT16, FLOAT16):
        padded = [*elements, constant(0, FLOAT32)]
        name = "bf16" if dtype == BFLOAT16 else "f16"
        pairs = range(0, len(elements), 2)
        return [instructions.round_pair(padded[i], padded[i + 1], name) for i in pairs]
    if bits == 64:
        wide = [bitcast(x, UINT64) for x in elements]
        return [convert(half, UINT32) for x in wide for half in (x, x >> 32)]
    if bits == 32:
        return [bitcast(x, UINT32) for x in elements]
    return join([[convert(x, UINT32) & ((1 << bits) - 1)] for x in elements], bits)


def of(x: Value) -> Words:
    return pack([x], x.dtype)


def butterfly(x: Value, mask: int) -> Value:
    """The value of the lane whose number differs by `mask`."""
    if x.constant is not None:
        return x
    moved = [instructions.shuffle(word, "bfly", constant(mask, UINT32)) for word in of(x)]
    return element(moved, 0, x.dtype)


def from_lane(x: Value, lane: Value) -> Value:
    if x.constant is not None:
        return x
    return element([instructions.shuffle(word, "idx", lane) for word in of(x)], 0, x.dtype)
