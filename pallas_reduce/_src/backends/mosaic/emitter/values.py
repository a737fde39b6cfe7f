"""Scalar values of one GPU thread, and the MLIR for arithmetic and control flow on them.

This file and `instructions.py` are the only ones that touch MLIR or PTX.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, scf
from numpy.typing import ArrayLike

from pallas_reduce._src.backends.base import instruction
from pallas_reduce._src.backends.mosaic import operations
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.dtypes import BOOL, FLOAT32, UINT32
from pallas_reduce._src.ir.vocabulary import COMPARISONS


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A register, or a constant that is folded while the kernel is written.

    Attributes:
      factors: those of a product that an addition may take unrounded.
      as_float: a cheaper way to float32 than the conversion instruction.
    """

    dtype: np.dtype
    register: ir.Value | None = None
    constant: Any = None
    factors: tuple[Value, Value] | None = None
    as_float: Callable[[], Value] | None = None

    @property
    def mlir(self) -> ir.Value:
        if self.constant is None:
            return self.register
        if self.dtype.kind == "f":
            return arith.constant(mlir_type(self.dtype), float(self.constant))
        return arith.constant(
            mlir_type(self.dtype), int(self.constant.view(f"i{self.dtype.itemsize}"))
        )

    def equals(self, number: float) -> bool:
        return self.constant is not None and bool(self.constant == number)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __mod__(self, other: Operand) -> Value:
        return apply("rem", self, other)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __lshift__(self, other: int) -> Value:
        return apply("shift_left", self, other) if other else self

    def __rshift__(self, other: int) -> Value:
        op = "shift_right_arithmetic" if self.dtype.kind == "i" else "shift_right_logical"
        return apply(op, self, other) if other else self

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return apply("ge", self, other)


Operand = Value | float


def constant(number: ArrayLike, dtype: np.dtype) -> Value:
    return Value(dtype, constant=np.asarray(number).astype(dtype)[()])


TRUE = constant(True, BOOL)
FALSE = constant(False, BOOL)


def mlir_type(dtype: np.dtype) -> ir.Type:
    floats = {"float16": ir.F16Type, "bfloat16": ir.BF16Type}
    floats |= {"float32": ir.F32Type, "float64": ir.F64Type}
    if dtype.name in floats:
        return floats[dtype.name].get()
    return ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)


def ptx(
    text: str,
    args: Sequence[Value],
    results: Sequence[np.dtype] = (),
    *,
    pure: bool = False,
    tied: int = 0,
) -> list[Value]:
    """Inline PTX, with `$0`, `$1`, ... for the results and then the arguments.

    The last `tied` arguments are the results' values before the instruction.
    """
    codes = {"bool": "b", "float32": "f", "float64": "d", "int64": "l", "uint64": "l"}
    plain = args[: len(args) - tied]
    constraints = [f"={codes.get(dtype.name, 'r')}" for dtype in results]
    constraints += [codes.get(arg.dtype.name, "r") for arg in plain] + list(map(str, range(tied)))
    types = [mlir_type(dtype) for dtype in results]
    if len(types) == 1:
        result = types[0]
    else:
        result = llvm.StructType.get_literal(types) if types else ir.Type.parse("!llvm.void")
    out = llvm.inline_asm(
        result, [arg.mlir for arg in args], text, ",".join(constraints), has_side_effects=not pure
    )
    outs = (
        [out] if len(types) == 1 else [llvm.extractvalue(t, out, [i]) for i, t in enumerate(types)]
    )
    return [Value(dtype, register) for dtype, register in zip(results, outs, strict=True)]


# Each is within 2 units in the last place, and flushes no subnormal argument.
_FLOAT32 = {"exp2": "ex2.approx.ftz", "rsqrt": "rsqrt.approx", "sqrt": "sqrt.rn", "div": "div.rn"}
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    **{name: getattr(operator, name) for name in COMPARISONS},
}


def _simplified(op: str, a: Value, b: Value) -> Value | None:
    if a.constant is not None and b.constant is not None:
        if op == "max" and a.constant > 0 and b.constant > 0:
            return constant(max(a.constant, b.constant), a.dtype)
        if op in _FOLDED:
            with np.errstate(all="ignore"):
                folded = _FOLDED[op](a.constant, b.constant)
            return constant(folded, folded.dtype)
    if a.dtype.kind == "f":
        is_exact = op == "div" and b.constant is not None and b.constant >= 1
        return a * (1 / b.constant) if is_exact and np.frexp(b.constant)[0] == 0.5 else None
    for x, y in ((a, b), (b, a)):
        if y.equals(0) and op in ("add", "or", "xor", "mul", "and"):
            return y if op in ("mul", "and") else x
        if y.equals(1) and (op == "mul" or (op == "and" and y.dtype == BOOL)):
            return x
    if (op == "sub" and b.equals(0)) or (op == "div" and b.equals(1)):
        return a
    return constant(0, a.dtype) if op == "rem" and b.equals(1) else None


def _compare(op: str, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        test = arith.CmpFPredicate["UNE" if op == "ne" else f"O{op.upper()}"]
        return Value(BOOL, arith.cmpf(test, a.mlir, b.mlir))
    sign = "" if op in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
    return Value(BOOL, arith.cmpi(arith.CmpIPredicate[sign + op], a.mlir, b.mlir))


def _fused(op: str, a: Value, b: Value) -> Value:
    if b.factors:
        (x, y) = b.factors
        rest = a
        x = apply("neg", x) if op == "sub" else x
    else:
        assert a.factors
        (x, y) = a.factors
        rest = apply("neg", b) if op == "sub" else b
    return Value(a.dtype, llvm.intr_fma(x.mlir, y.mlir, rest.mlir))


def _call_libdevice(name: str, args: Sequence[Value]) -> Value:
    if args[0].dtype == FLOAT32:
        name += "f"
    kind = mlir_type(args[0].dtype)
    module = ir.InsertionPoint.current.block.owner
    while module.name != "builtin.module":
        module = module.parent
    if name not in ir.SymbolTable(module):
        signature = ir.Type.parse(f"!llvm.func<{kind} ({', '.join(str(kind) for _ in args)})>")
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
    return Value(args[0].dtype, llvm.call(kind, [x.mlir for x in args], [], [], callee=name))


def apply(op: str, *operands: Operand) -> Value:
    """An elementwise operation. Python numbers take the dtype of the first value."""
    dtype = next(x.dtype for x in operands if isinstance(x, Value))
    args = [x if isinstance(x, Value) else constant(x, dtype) for x in operands]
    if len(args) == 2 and (simple := _simplified(op, *args)):
        return simple
    if op in COMPARISONS:
        return _compare(op, *args)
    if op in ("add", "sub") and any(x.factors for x in args):
        return _fused(op, *args)
    if dtype == FLOAT32 and op == "exp":
        return apply("exp2", args[0] * float(np.log2(np.e)))
    if dtype == FLOAT32 and op in _FLOAT32:
        names = ", ".join(f"${i}" for i in range(len(args) + 1))
        return ptx(f"{_FLOAT32[op]}.f32 {names};", args, [dtype], pure=True)[0]
    if dtypes.is_float(dtype) and op in operations.LIBDEVICE:
        return _call_libdevice(operations.LIBDEVICE[op], args)
    if dtypes.is_float(dtype) and op in operations.MATH:
        return Value(dtype, getattr(math, operations.MATH[op])(*(x.mlir for x in args)))
    if name := instruction(operations.ARITHMETIC, op, dtype):
        return Value(dtype, getattr(arith, name)(*(x.mlir for x in args)))
    raise NotImplementedError(f"The mosaic back end has no '{op}' of {dtype.name} values.")


def quick_quotient(a: Value, b: Value) -> Value:
    """For floats. In float32 it is within 2 units in the last place."""
    if a.dtype == FLOAT32:
        return ptx("div.full.f32 $0, $1, $2;", [a, b], [FLOAT32], pure=True)[0]
    return Value(a.dtype, arith.divf(a.mlir, b.mlir))


def product(a: Value, b: Value) -> Value:
    return dataclasses.replace(a * b, factors=(a, b))


def rounded(x: Value) -> Value:
    return dataclasses.replace(x, factors=None) if x.factors else x


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    if condition.constant is not None:
        return if_true if condition.constant else if_false
    return Value(if_true.dtype, arith.select(condition.mlir, if_true.mlir, if_false.mlir))


def bitcast(x: Value, dtype: np.dtype) -> Value:
    if x.constant is not None:
        return Value(dtype, constant=x.constant.view(dtype))
    same = mlir_type(dtype) == mlir_type(x.dtype)
    return Value(dtype, x.mlir if same else arith.bitcast(mlir_type(dtype), x.mlir))


def convert(x: Value, dtype: np.dtype) -> Value:
    """Converts to anything but bool. As in XLA, floats saturate to integers and NaN becomes 0."""
    source = x.dtype
    target = mlir_type(dtype)
    from_float = dtypes.is_float(source)
    to_float = dtypes.is_float(dtype)
    if source == dtype:
        return x
    if x.constant is not None and not from_float:
        return constant(x.constant, dtype)
    if x.as_float and dtype == FLOAT32:
        return x.as_float()
    if from_float and not to_float:
        suffix = f"{'s' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}.f{8 * source.itemsize}"
        whole = ptx(f"cvt.rzi.{suffix} $0, $1;", [x], [dtype], pure=True)[0]
        return select(apply("ne", x, x), constant(0, dtype), whole)
    if from_float:
        cast = arith.extf if dtype.itemsize > source.itemsize else arith.truncf
    elif to_float:
        cast = arith.sitofp if source.kind == "i" else arith.uitofp
    elif source != BOOL and dtype.itemsize == source.itemsize:
        return Value(dtype, x.mlir)
    elif dtype.itemsize < source.itemsize:
        cast = arith.trunci
    else:
        cast = arith.extsi if source.kind == "i" else arith.extui
    return Value(dtype, cast(target, x.mlir))


def narrow(x: Value, dtype: np.dtype) -> Value:
    """Rounds or wraps to a narrow dtype, and widens again."""
    if dtypes.is_float(dtype):
        return convert(convert(x, dtype), x.dtype)
    spare = 32 - dtypes.bits(dtype)
    return (x << spare) >> spare


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(condition.mlir).then_block):
        yield
        scf.yield_([])


def update_if(condition: Value, update: Callable[[], list[Value]], old: list[Value]) -> list[Value]:
    """`update()` where the condition holds, and `old` elsewhere."""
    if condition.equals(True):
        return update()
    op = scf.IfOp(condition.mlir, [mlir_type(x.dtype) for x in old], has_else=True)
    with ir.InsertionPoint(op.then_block):
        scf.yield_([x.mlir for x in update()])
    with ir.InsertionPoint(op.else_block):
        scf.yield_([x.mlir for x in old])
    return [Value(x.dtype, register) for x, register in zip(old, op.results, strict=True)]


def switch(
    number: Value, cases: range, body: Callable[[int], list[Value]], results: int = 0
) -> list[Value]:
    """`body(number)`, which gives so many words, from a copy of its code for each case."""
    if number.constant is not None:
        return body(int(number.constant))
    if len(cases) == 1:
        return body(cases[0])
    half = len(cases) // 2
    op = scf.IfOp((number < cases[half]).mlir, [mlir_type(UINT32)] * results, has_else=True)
    for block, own in ((op.then_block, cases[:half]), (op.else_block, cases[half:])):
        with ir.InsertionPoint(block):
            scf.yield_([x.mlir for x in switch(number, own, body, results)])
    return [Value(UINT32, register) for register in op.results]


def loop(
    count: int, body: Callable[[Value, list[Value]], list[Value]], carried: Sequence[Value] = ()
) -> list[Value]:
    """Runs `body(i, carried)` for each `i` below `count`, in one copy of its code."""
    if count < 2:
        return body(constant(0, UINT32), list(carried)) if count else list(carried)

    def typed(registers: Sequence[ir.Value]) -> list[Value]:
        return [Value(x.dtype, r) for x, r in zip(carried, registers, strict=True)]

    bounds = (constant(bound, UINT32).mlir for bound in (0, count, 1))
    op = scf.ForOp(*bounds, [x.mlir for x in carried])
    # Tiles are already unrolled as far as the registers allow.
    annotation = "#llvm.loop_annotation<unroll = <disable = true>>"
    op.attributes["llvm.loop_annotation"] = ir.Attribute.parse(annotation)
    with ir.InsertionPoint(op.body):
        results = body(Value(UINT32, op.induction_variable), typed(op.inner_iter_args))
        scf.yield_([x.mlir for x in results])
    return typed(op.results)
