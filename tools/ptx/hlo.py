"""Reading the text of a compiled program's HLO."""

from __future__ import annotations

import dataclasses
import re

_NAME = r"%[\w.-]+"


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    op: str
    arguments: str
    attributes: str
    is_root: bool

    @property
    def operands(self) -> list[str]:
        return re.findall(_NAME, self.arguments)

    @property
    def is_kernel(self) -> bool:
        """Whether it launches a Pallas kernel, through Mosaic or Triton."""
        return bool(re.search(r'custom_call_target="[^"]*(mosaic|triton)', self.attributes))

    def called(self, attribute: str) -> list[str]:
        """The computations that an attribute names."""
        found = re.search(rf"\b{attribute}=({_NAME}|\{{.*?\}})", self.attributes)
        return re.findall(_NAME, found[1]) if found else []


Computation = dict[str, Instruction]


@dataclasses.dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: str

    def fused_in(self, x: Instruction) -> Computation:
        """The instructions of a fusion. Any other instruction has none."""
        is_fusion = x.op in ("fusion", "fusion-start")
        return self.computations[x.called("calls")[0]] if is_fusion else {}


def parse(text: str) -> Module:
    line = rf"^\s*(ROOT )?({_NAME}) = (.*?) ([\w-]+)\((.*?)\)(.*)$"
    bodies = re.findall(rf"^(?:ENTRY )?({_NAME}) [^\n]*\{{\n(.*?)^\}}", text, re.M | re.S)
    computations = {
        name: {
            m[2]: Instruction(*m.groups()[1:], bool(m[1])) for m in re.finditer(line, body, re.M)
        }
        for name, body in bodies
    }
    return Module(computations, re.findall(rf"^ENTRY ({_NAME})", text, re.M)[0])
