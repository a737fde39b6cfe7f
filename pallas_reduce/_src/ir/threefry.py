"""Threefry-2x32, the hash behind `jax.random`, on 32-bit words.

It is from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

from pallas_reduce._src.ir.nodes import Node, apply

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_BLOCKS = 5


def _rotated(x: Node, bits: int) -> Node:
    return apply("shift_left", x, bits) | apply("shift_right_logical", x, 32 - bits)


def hashed(key_high: Node, key_low: Node, high: Node, low: Node) -> tuple[Node, Node]:
    keys = [key_high, key_low, apply("xor", apply("xor", key_high, key_low), _PARITY)]
    high += key_high
    low += key_low
    for block in range(1, _BLOCKS + 1):
        for bits in _ROTATIONS[(block - 1) % 2]:
            high += low
            low = apply("xor", _rotated(low, bits), high)
        high += keys[block % 3]
        low += keys[(block + 1) % 3] + block
    return high, low
