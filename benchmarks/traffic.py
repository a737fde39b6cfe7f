"""The bytes that cross the boundaries of a compiled program's kernels, read from its HLO.

These are counts, not times: they do not see hits in the L2 cache.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

_NAME = r"%[\w.-]+"
_FREE = frozenset(
    """add-dependency after-all bitcast constant get-tuple-element opt-barrier parameter
    partition-id tuple""".split()
)
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_SLICES = ("dynamic-slice", "gather", "slice")
# The operand that holds what each of these writes into its first one.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    type: str
    op: str
    arguments: str
    attributes: str
    is_root: bool

    @property
    def operands(self) -> list[str]:
        return re.findall(_NAME, self.arguments)

    def called(self, attribute: str) -> str | None:
        found = re.search(rf"\b{attribute}=({_NAME})", self.attributes)
        return found[1] if found else None


Computation = dict[str, _Instruction]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`moved` and `multiply_adds` count every trip of the loops around it."""

    name: str
    is_ours: bool
    moved: int
    multiply_adds: int

    @property
    def is_matrix_product(self) -> bool:
        return self.multiply_adds > 0


@dataclasses.dataclass(frozen=True)
class Collective:
    """`values` and `size`, in bytes, are those of the larger side, in one of its `trips`."""

    kind: str
    values: int
    size: int
    trips: int


def _bytes(types: str) -> int:
    total = 0
    for bits, dims in re.findall(r"\b(?:pred|[a-z]+(\d+))\w*\[([\d,]*)\]", types):
        total += math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8
    return total


def _parse(text: str) -> tuple[dict[str, Computation], str]:
    """Every computation, and the name of the entry."""
    line = rf"^\s*(ROOT )?({_NAME}) = (.*?) ([\w-]+)\((.*?)\)(.*)$"
    computations = {
        name: {
            m[2]: _Instruction(*m.groups()[1:], bool(m[1])) for m in re.finditer(line, body, re.M)
        }
        for name, body in re.findall(
            rf"^(?:ENTRY )?({_NAME}) [^\n]*\{{\n(.*?)^\}}", text, re.M | re.S
        )
    }
    return computations, re.findall(rf"^ENTRY ({_NAME})", text, re.M)[0]


def _readers(fusion: Computation, name: str) -> Iterator[tuple[_Instruction, str]]:
    """Each one, with the name under which it reads the value. It looks through conversions."""
    if fusion[name].is_root:
        yield fusion[name], ""
    for reader in fusion.values():
        if name in reader.operands and reader.op in ("bitcast", "convert"):
            yield from _readers(fusion, reader.name)
        elif name in reader.operands:
            yield reader, name


def _untouched(fusion: Computation) -> int:
    """The bytes of a fusion's arrays that it only takes slices of, or updates in place."""
    spared = 0
    for parameter in (x for x in fusion.values() if x.op == "parameter"):
        size = _bytes(parameter.type)
        readers = list(_readers(fusion, parameter.name))
        if not readers or any(reader.operands[:1] != [name] for reader, name in readers):
            continue
        if all(reader.op in _SLICES for reader, _ in readers):
            share = sum(_bytes(x.type) / _bytes(fusion[name].type) for x, name in readers)
            spared += round(size * max(1 - share, 0))
        elif len(readers) == 1 and (reader := readers[0][0]).op in _UPDATES:
            spared += 2 * size - _bytes(fusion[reader.operands[_UPDATES[reader.op]]].type)
    return spared


def _executed(
    computations: dict[str, Computation], name: str, trips: int = 1
) -> Iterator[tuple[_Instruction, Computation, int]]:
    """Each instruction outside fusions, with its computation and how often it runs."""
    body = computations[name]
    for x in body.values():
        if x.op == "while":
            (count,) = re.findall(r"known_trip_count\W+n\W+(\d+)", x.attributes)
            yield from _executed(computations, x.called("body"), trips * int(count))
        elif x.op == "call":
            yield from _executed(computations, x.called("to_apply"), trips)
        elif x.op == "async-start":
            yield from _executed(computations, x.called("calls"), trips)
        elif x.op not in _FREE and "AllocateBuffer" not in x.attributes:
            yield x, body, trips


def _values(types: str) -> int:
    """In the first array."""
    dims = re.findall(r"\[([\d,]*)\]", types)[0]
    return math.prod(map(int, filter(None, dims.split(","))))


def _multiply_adds(x: _Instruction, body: Computation) -> int:
    """Of a product with no batch dimensions, whose arrays have MK, KN and MN values."""
    if x.op != "dot" and "__cublas" not in x.attributes:
        return 0
    factors = (_values(body[name].type) for name in x.operands[:2])
    return math.isqrt(math.prod(factors) * _values(x.type))


def kernels(compiled: Any) -> list[Kernel]:
    computations, entry = _parse(compiled.as_text())
    found = []
    for x, body, trips in _executed(computations, entry):
        fusion = computations.get(x.called("calls"), {})
        work = _multiply_adds(x, body) + sum(_multiply_adds(y, fusion) for y in fusion.values())
        is_cublas = "__cublas" in x.attributes
        written = re.sub(r"s8\[\d+\]", "", x.type) if is_cublas else x.type  # Its workspace.
        read = sum(_bytes(body[operand].type) for operand in set(x.operands))
        moved = _bytes(written) + read - _untouched(fusion)
        is_ours = 'custom_call_target="mosaic' in x.attributes
        found.append(Kernel(x.name, is_ours, trips * moved, trips * work))
    return found


def collectives(compiled: Any) -> list[Collective]:
    """One for each array of each collective."""
    found = []
    for x, body, trips in _executed(*_parse(compiled.as_text())):
        kind = x.op.removesuffix("-start")
        if kind in _COLLECTIVES:
            arrays = [body[name].type for name in x.operands]
            if kind == "all-gather":
                arrays = re.findall(r"\w+\[[\d,]*\]", x.type)[-len(arrays) :]
            found += [Collective(kind, _values(y), _bytes(y), trips) for y in arrays]
    return found


def hlo_traffic(compiled: Any) -> tuple[int, int]:
    """How many kernels an executable has, and their bytes."""
    found = kernels(compiled)
    return len(found), sum(kernel.moved for kernel in found)
