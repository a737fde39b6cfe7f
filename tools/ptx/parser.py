"""Reading the one kernel in a PTX module."""

from __future__ import annotations

import dataclasses
import re

import ml_dtypes
import numpy as np

TYPES = {
    f"{k}{b}": np.dtype(f"{c}{b // 8}") for b in (8, 16, 32, 64) for k, c in ("bu", "uu", "si")
}
TYPES |= {f"f{b}": np.dtype(f"f{b // 8}") for b in (16, 32, 64)}
TYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "pred": np.dtype(bool)}
TYPES |= {"f16x2": np.dtype("u4"), "bf16x2": np.dtype("u4")}
# Two values each.
FLOAT8_PAIRS = {"e4m3x2": ml_dtypes.float8_e4m3fn, "e5m2x2": ml_dtypes.float8_e5m2}
TYPES |= dict.fromkeys(FLOAT8_PAIRS, np.dtype("u2"))


class Unsupported(NotImplementedError):
    """An instruction or modifier that the emulator does not know, and so will not guess at."""


@dataclasses.dataclass(eq=False)
class Instruction:
    text: str
    guard: str | None
    op: str
    modifiers: list[str]
    args: list[str]
    scopes: tuple[int, ...]

    def expect(self, *known: str) -> list[str]:
        """Returns the type suffixes, and refuses any other modifier that is not `known`."""
        unknown = [m for m in self.modifiers if m not in TYPES and m not in known]
        if unknown:
            raise Unsupported(f"unknown modifier .{unknown[0]}: {self.text}")
        return [m for m in self.modifiers if m in TYPES]


@dataclasses.dataclass
class Module:
    code: list[Instruction]
    labels: dict[tuple[int, str], int]
    registers: dict[str, np.dtype]
    parameters: list[str]

    def target(self, instruction: Instruction) -> int:
        keys = ((scope, instruction.args[0]) for scope in reversed(instruction.scopes))
        return next(self.labels[key] for key in keys if key in self.labels)

    def storage(self, name: str) -> np.dtype:
        """The unsigned type that holds a register's bits."""
        return self.registers.get(name) or self.registers[name.rstrip("0123456789")]


def names(arg: str) -> list[str]:
    return re.findall(r"[^\s{},]+", arg)


_TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")


def parse(ptx: str) -> Module:
    ptx = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", ptx[ptx.index(".entry") :], flags=re.M)
    header, body = ptx.split("{", 1)
    module = Module([], {}, {}, re.findall(r"\.param [^,)]*?(\w+)\s*[,)]", header))
    scopes = (0,)
    for token in _TOKEN.finditer(body):
        brace, label, statement = token.groups()
        if brace:
            scopes = (*scopes, token.end()) if brace == "{" else scopes[:-1]
            if not scopes:
                break
        elif label:
            module.labels[scopes[-1], label] = len(module.code)
        elif declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement):
            dtype = TYPES[declared[1]]
            for name in re.findall(r"([%\w]+)(?:<\d+>)?", declared[2]):
                module.registers[name] = (
                    dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")
                )
        elif not statement.startswith("."):
            guard, op, rest = re.match(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", statement, re.S).groups()
            args = [arg.strip() for arg in re.findall(r"\s*\{.*?\}|[^,]+", rest)]
            op, *modifiers = op.split(".")
            text = " ".join(statement.split())
            module.code.append(Instruction(text, guard, op, modifiers, args, scopes))
    return module
