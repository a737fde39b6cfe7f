"""Finds faults in the buffers that a compiled program hands its GPU kernels.

XLA fuses a kernel with the slices that it reads and writes, and then passes it addresses inside the
larger buffers. The emulator always gets fresh buffers, so it cannot see what goes wrong there.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from tools.ptx import hlo
from tools.ptx.hlo import Computation, Instruction

# Their result lies in the memory of their first operand.
_SAME_MEMORY = ("bitcast", "opt-barrier", "add-dependency")
_INSIDE_A_FUSION = (*_SAME_MEMORY, "slice", "dynamic-slice", "dynamic-update-slice")


class BufferFault(AssertionError):
    """A program whose kernel would give a wrong result on a GPU."""


def _owner(
    body: Computation, name: str, views: tuple[str, ...], path: tuple[int, ...] = ()
) -> tuple[Instruction, tuple[int, ...]]:
    """The instruction whose result holds a value, and the value's place in that result's tuples."""
    x = body[name]
    if x.op == "get-tuple-element":
        index = int(re.findall(r"index=(\d+)", x.attributes)[0])
        return _owner(body, x.operands[0], views, (index, *path))
    if x.op == "tuple" and path:
        return _owner(body, x.operands[path[0]], views, path[1:])
    return _owner(body, x.operands[0], views, path) if x.op in views else (x, path)


def _faults_of(fusion: Instruction, inside: Computation, outside: Computation) -> Iterator[str]:
    def buffer_of(name: str) -> tuple[Instruction, tuple[int, ...]]:
        x, path = _owner(inside, name, _INSIDE_A_FUSION)
        if x.op != "parameter":
            return x, path
        return _owner(outside, fusion.operands[int(x.arguments)], _SAME_MEMORY, path)

    updates = (x for x in inside.values() if x.op == "dynamic-update-slice")
    written = {buffer_of(x.operands[0]) for x in updates}
    for kernel in (x for x in inside.values() if x.is_kernel):
        if "output_to_operand_aliasing" in kernel.attributes:
            yield (
                f"{kernel.name} overwrites an operand inside the slice fusion {fusion.name},"
                " where its result is another buffer"
            )
        for x, _ in written.intersection(map(buffer_of, kernel.operands)):
            yield f"{kernel.name} reads and writes one buffer, {x.name}, in {fusion.name}"


def faults(text: str) -> list[str]:
    """One sentence for each fault in the HLO of a compiled program."""
    module = hlo.parse(text)
    return [
        fault
        for body in module.computations.values()
        for x in body.values()
        if any(y.is_kernel for y in module.fused_in(x).values())
        for fault in _faults_of(x, module.fused_in(x), body)
    ]


def check(text: str) -> None:
    """Raises BufferFault if the program has a fault."""
    if found := faults(text):
        raise BufferFault("\n".join(found))
