"""The operations that this back end has. The emitter reads the same tables."""

from __future__ import annotations

from pallas_reduce._src.backends.base import ByKind, instruction
from pallas_reduce._src.ir import dtypes, vocabulary
from pallas_reduce._src.ir.nodes import Node

# In MLIR's `arith` dialect. LLVM never fuses a product of these into a sum by itself.
ARITHMETIC = {
    "add": ByKind("addf", "addi", "addi"),
    "sub": ByKind("subf", "subi", "subi"),
    "mul": ByKind("mulf", "muli", "muli"),
    "div": ByKind("divf", "divsi", "divui"),
    "rem": ByKind(signed="remsi", unsigned="remui"),
    "max": ByKind("maximumf", "maxsi", "maxui"),
    "min": ByKind("minimumf", "minsi", "minui"),
    "neg": ByKind("negf"),
    "and": ByKind.bitwise("andi"),
    "or": ByKind.bitwise("ori"),
    "xor": ByKind.bitwise("xori"),
    "shift_left": ByKind.bitwise("shli"),
    "shift_right_logical": ByKind.bitwise("shrui"),
    "shift_right_arithmetic": ByKind.bitwise("shrsi"),
}
# For floats, in MLIR's `math` dialect. They become instructions, or calls into NVIDIA's libdevice.
MATH = {
    name: name
    for name in """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1
    floor log log1p rsqrt sin sinh sqrt tan tanh""".split()
} | {"abs": "absf", "pow": "powf", "round_even": "roundeven"}
# For floats, in libdevice, where Mosaic's passes would not send them by themselves.
LIBDEVICE = {"rem": "__nv_fmod"}


def has(x: Node) -> bool:
    dtype = x.args[0].dtype
    if x.op in vocabulary.COMPARISONS:
        return dtype != dtypes.BOOL
    if dtypes.is_float(dtype) and (x.op in MATH or x.op in LIBDEVICE):
        return True
    return instruction(ARITHMETIC, x.op, dtype) is not None
