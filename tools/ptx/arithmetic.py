"""What PTX's arithmetic instructions compute, on one NumPy lane per thread.

An `.approx` instruction gives the correctly rounded result, so its true error is not modelled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from tools.ptx.parser import FLOAT8_PAIRS, TYPES, Instruction, Unsupported

Formula = Callable[..., np.ndarray]
# An instruction's function, and PTX's names for the types of its operands and of its result.
Decoded = tuple[Formula, list[str], str]

_ROUNDINGS = ("rn", "rz", "rm", "rp")
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_WIDER = {"16": "32", "32": "64"}


def _is_float(t: str) -> bool:
    return "f" in t


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo("f4").tiny, x * 0, x)


def _round(exact: np.ndarray, t: str, modifiers: Sequence[str]) -> np.ndarray:
    if "sat" in modifiers:
        exact = np.fmin(np.fmax(exact, 0), 1)
    near = exact.astype(TYPES[t])
    if "rm" in modifiers or "rz" in modifiers:
        over = (near > exact) & ("rm" in modifiers or (exact > 0))
        near = np.where(over, np.nextafter(near, near.dtype.type(-np.inf)), near)
    if "rp" in modifiers or "rz" in modifiers:
        under = (near < exact) & ("rp" in modifiers or (exact < 0))
        near = np.where(under, np.nextafter(near, near.dtype.type(np.inf)), near)
    return _flushed(near) if "ftz" in modifiers and t == "f32" else near


def _extreme(pick: Formula, negative: bool, keeps_nan: bool) -> Formula:
    def extreme(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        zeros = np.where(np.signbit(a) == negative, a, b)
        best = np.where(a == b, zeros, pick(a, b))
        return np.where(np.isnan(a) | np.isnan(b), np.nan, best) if keeps_nan else best

    return lambda *args: functools.reduce(extreme, args)  # Blackwell's take three.


def _float(op: str, instruction: Instruction, t: str) -> Decoded:
    modifiers = instruction.modifiers
    instruction.expect(*_ROUNDINGS, "ftz", "sat", "approx", "full", "NaN")
    formulas = {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
        "fma": lambda a, b, c: a * b + c, "neg": np.negative, "abs": np.abs,
        "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a),
        "ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh,
        "copysign": lambda sign, x: np.copysign(x, sign),
        "max": _extreme(np.fmax, False, "NaN" in modifiers),
        "min": _extreme(np.fmin, True, "NaN" in modifiers),
    }  # fmt: skip
    if op not in formulas:
        raise Unsupported(f"unknown instruction: {instruction.text}")
    needs_more = t == "f64" and (op == "fma" or {"rz", "rm", "rp"} & set(modifiers))
    formula = formulas[op]
    wide = np.longdouble if needs_more else np.float64
    flush = _flushed if "ftz" in modifiers and t == "f32" else lambda x: x

    def compute(*args: np.ndarray) -> np.ndarray:
        return _round(formula(*(flush(x).astype(wide) for x in args)), t, modifiers)

    return compute, [t] * (len(instruction.args) - 1), t


def _float_pairs(op: str, instruction: Instruction, t: str) -> Decoded:
    """Two 16-bit values in each word."""
    compute, types, half = _float(op, instruction, t.removesuffix("x2"))

    def both(*words: np.ndarray) -> np.ndarray:
        return compute(*(np.ascontiguousarray(w).view(TYPES[half]) for w in words)).view("u4")

    return both, [t] * len(types), t


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize == 8:
        return ((a.astype(object) * b.astype(object) >> 64) % 2**64).astype("u8").view(a.dtype)
    wide = f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _multiply(instruction: Instruction, t: str) -> Decoded:
    instruction.expect("lo", "hi", "wide")
    (part,) = (m for m in instruction.modifiers if m not in TYPES)
    result = t[0] + _WIDER[t[1:]] if part == "wide" else t

    def compute(a: np.ndarray, b: np.ndarray, c: np.ndarray | int = 0) -> np.ndarray:
        return (_high_product(a, b) if part == "hi" else a.astype(TYPES[result]) * b) + c

    return compute, [t, t, result][: len(instruction.args) - 1], result


def _shift(left: bool) -> Formula:
    def shift(x: np.ndarray, by: np.ndarray) -> np.ndarray:
        width = 8 * x.itemsize
        capped = np.minimum(by, width - 1).astype(x.dtype)
        moved = x << capped if left else x >> capped
        return moved if x.dtype.kind == "i" and not left else np.where(by < width, moved, 0)

    return shift


def _extract(x: np.ndarray, start: np.ndarray, count: np.ndarray) -> np.ndarray:
    spare = (8 * x.itemsize - count).astype(x.dtype)
    return (x >> start.astype(x.dtype)) << spare >> spare


def _insert(field: np.ndarray, x: np.ndarray, start: np.ndarray, count: np.ndarray) -> np.ndarray:
    mask = ((1 << count.astype("u8")) - 1 << start).astype(x.dtype)
    return x & ~mask | field << start.astype(x.dtype) & mask


def _permute(a: np.ndarray, b: np.ndarray, picks: np.ndarray) -> np.ndarray:
    pool = a.astype("u8") | b.astype("u8") << 32
    result = 0
    for i in range(4):
        pick = picks.astype("u8") >> 4 * i & 15
        byte = pool >> (pick & 7) * 8 & 255
        result = result | np.where(pick & 8, (byte >> 7) * 255, byte) << 8 * i
    return result


def _by_truth_table(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Bit `4 * a + 2 * b + c` of the table is the result for those three bits."""
    result = np.zeros_like(a)
    for row in range(8):
        matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | np.where(table >> row & 1, matches, 0)
    return result


def _funnel(instruction: Instruction) -> Decoded:
    instruction.expect("l", "r", "wrap", "clamp")

    def funnel(low: np.ndarray, high: np.ndarray, by: np.ndarray) -> np.ndarray:
        by = by % 32 if "wrap" in instruction.modifiers else np.minimum(by, 32)
        pair = high.astype("u8") << 32 | low
        return pair << by >> 32 if "l" in instruction.modifiers else pair >> by

    return funnel, ["b32"] * 3, "b32"


_INTEGER = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs,
    "min": np.minimum, "max": np.maximum, "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "prmt": _permute, "lop3": _by_truth_table,
}  # fmt: skip
_WITH_COUNTS = {"shl": (_shift(True), 1), "shr": (_shift(False), 1)}
_WITH_COUNTS |= {"bfe": (_extract, 2), "bfi": (_insert, 2)}
_ORDERED = {
    "eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal, "num": lambda a, b: (a == a) & (b == b),
}  # fmt: skip


def _compare(instruction: Instruction) -> Decoded:
    test, *_ = instruction.modifiers
    (t,) = instruction.expect(
        *_ORDERED, *(f"{name}u" for name in _ORDERED), "nan", "and", "or", "xor"
    )
    if "|" in instruction.args[0]:
        raise Unsupported(f"two results: {instruction.text}")

    def compare(a: np.ndarray, b: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        holds = _ORDERED[test.removesuffix("u")](a, b) if test != "nan" else False
        if test == "nan" or test.endswith("u"):
            holds = holds | (a != a) | (b != b)
        return holds if c is None else _INTEGER[instruction.modifiers[1]](holds, c)

    return compare, [t, t, "pred"][: len(instruction.args) - 1], "pred"


def _convert_float8(instruction: Instruction) -> Decoded:
    target, source = instruction.expect("rn", "satfinite")

    def narrow(x: np.ndarray) -> np.ndarray:
        dtype = FLOAT8_PAIRS[target]
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        byte = np.clip(x, -largest, largest).astype(dtype).view("u1")
        return np.where(np.isnan(x), 0x7F, byte).astype("u2")

    def widen(pairs: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(pairs).view(FLOAT8_PAIRS[source]).astype("f2").view("u4")

    if source == "f32" and "satfinite" in instruction.modifiers:
        return (lambda high, low: narrow(high) << 8 | narrow(low)), ["f32", "f32"], "b16"
    if target == "f16x2":
        return widen, ["b16"], "b32"
    raise Unsupported(f"unknown instruction: {instruction.text}")


def _convert(instruction: Instruction) -> Decoded:
    modifiers = instruction.modifiers
    if FLOAT8_PAIRS.keys() & set(modifiers):
        return _convert_float8(instruction)
    target, source = instruction.expect(*_ROUNDINGS, *_TO_INTEGER, "ftz", "sat")
    whole = next((_TO_INTEGER[m] for m in modifiers if m in _TO_INTEGER), None)
    if "sat" in modifiers and not _is_float(target):
        raise Unsupported(f"saturating integer conversion: {instruction.text}")

    def convert(x: np.ndarray, t: str = target) -> np.ndarray:
        if not _is_float(source) and not _is_float(t):
            return x.astype(TYPES[t])
        x = _flushed(x) if "ftz" in modifiers else x
        x = x.astype("f8" if _is_float(source) or x.itemsize < 8 else np.longdouble)
        x = whole(x) if whole else x
        if _is_float(t):
            return _round(x, t, modifiers)
        limits = np.iinfo(TYPES[t])
        return np.clip(np.nan_to_num(x).astype(np.longdouble), limits.min, limits.max).astype(
            TYPES[t]
        )

    def convert_pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        high, low = (convert(x, target[:-2]).view("u2").astype("u4") for x in (high, low))
        return high << 16 | low

    if target.endswith("x2"):
        return convert_pair, [source] * 2, target
    return convert, [source], target


def decode(instruction: Instruction) -> Decoded:
    op = instruction.op
    t = instruction.modifiers[-1] if instruction.modifiers else ""
    count = len(instruction.args) - 1
    if t not in TYPES:
        raise Unsupported(f"unknown instruction: {instruction.text}")
    if op in ("setp", "cvt", "shf"):
        return {"setp": _compare, "cvt": _convert, "shf": _funnel}[op](instruction)
    if op == "selp":
        instruction.expect()
        raw = f"b{8 * TYPES[t].itemsize}"
        return (lambda a, b, c: np.where(c, a, b)), [raw, raw, "pred"], raw
    if _is_float(t):
        return (_float_pairs if t.endswith("x2") else _float)(op, instruction, t)
    if op in ("mul", "mad"):
        return _multiply(instruction, t)
    instruction.expect()
    if op in _WITH_COUNTS:
        formula, counts = _WITH_COUNTS[op]
        return formula, [t] * (count - counts) + ["u32"] * counts, t
    if op in _INTEGER:
        return _INTEGER[op], [t] * count, t
    raise Unsupported(f"unknown instruction: {instruction.text}")
