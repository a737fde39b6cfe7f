"""The command line: `check` tests this device against float64, and `tune` times plans on it."""

from __future__ import annotations

import argparse
import math
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

import pallas_reduce as pr
from pallas_reduce._src.check.cases import OPS, Case, standard_cases
from pallas_reduce._src.plan import tuning_files

__all__: list[str] = []
_USUAL_OPS = ["softmax", "layer_norm", "rms_norm", "cross_entropy"]
_FLOATS = ["float16", "bfloat16", "float32", "float64"]
# The least that tuning holds for each value: operands, results, a reference and its bounds.
_BYTES_PER_VALUE = 16
_MOST_AXES = 32


def _check(cases: Iterable[Case]) -> int:
    device = jax.devices()[0]
    print(
        f"pallas_reduce {pr.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__},"
        f" numpy {np.__version__}, Python {platform.python_version()}\n"
        f"device: {device.device_kind} ({device.platform})\n\n"
        f"{'case':52}{'forward, backward':32}error / bound"
    )
    verdicts = []
    for case in cases:
        try:
            records = pr.explain(case.compute, *case.arguments)
            ran = ", ".join(f"{r.backend} {r.schedule or ''}".strip() for r in records)
            excess = case.excess(jax.jit(case.compute)(*case.arguments))
            outcome = f"{ran:32}{excess:.2f}{'  MISMATCH' if excess > 1 else ''}"
        except Exception as error:  # One broken case must not hide the others.
            excess = np.inf
            outcome = f"FAILED: {type(error).__name__}: {error}"
        verdicts.append(excess <= 1)
        print(f"{case!s:52}{outcome}", flush=True)
    print(f"\n{sum(verdicts)} of {len(verdicts)} cases are within their bounds.")
    return 0 if all(verdicts) else 1


def _memory_bytes() -> int:
    """What the default device has in all."""
    reported = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    if reported or not hasattr(os, "sysconf"):
        return reported or sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _check_shape(shape: tuple[int, ...], args: argparse.Namespace) -> None:
    name = "x".join(map(str, shape))
    if not -len(shape) <= args.axis < len(shape):
        raise ValueError(f"--axis {args.axis} is out of bounds for the shape {name}")
    if "gemv" in args.ops and len(shape) != 2:
        raise ValueError(f"gemv needs the shape of a matrix, such as 4096x1024, but got {name}")
    most = _memory_bytes() // _BYTES_PER_VALUE
    if math.prod(shape) > most:
        raise ValueError(
            f"the shape {name} is too large: this device has memory to tune {most:,} values."
            " A plan holds for any number of rows, so give fewer."
        )


def _tune(args: argparse.Namespace) -> int:
    for shape in args.shapes:
        _check_shape(shape, args)
    cases = [
        Case(op, shape, dtype, (args.axis if op != "gemv" else -1,))
        for op in args.ops
        for shape in args.shapes
        for dtype in args.dtypes
    ]

    def everything(*arguments: Any) -> Any:
        pairs = zip(cases, arguments, strict=True)
        return [(case.call(given[0], *given[2:]), case.compute(*given)) for case, given in pairs]

    with jax.enable_x64("float64" in args.dtypes):
        arguments = [case.types for case in cases]
        results = pr.tune(everything, *arguments, budget=args.budget, path=args.path)
    for result in results:
        outcome = (
            f"{result.speedup:.2f}x with {result.plan}" if result.plan else "the default stays"
        )
        print(f"{result.name}{list(result.shape)}: {outcome} ({result.tried} plans tried)")
    if any(result.plan for result in results):
        print(f"Plans go to {args.path or tuning_files.default_path()}")
    return 1 if any(result.rejected for result in results) else 0


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.split("x")
    if not 2 <= len(sizes) <= _MOST_AXES or not all(
        size.isdecimal() and int(size) for size in sizes
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x1024")
    return tuple(map(int, sizes))


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pallas_reduce")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="run every operation and schedule against float64")
    tune = commands.add_parser("tune", help="time the plans for given shapes, and save the winners")
    tune.add_argument("shapes", nargs="+", type=_shape, metavar="SHAPE", help="such as 4096x1024")
    tune.add_argument("--ops", nargs="+", choices=list(OPS), default=_USUAL_OPS, metavar="OP")
    tune.add_argument("--dtypes", nargs="+", choices=_FLOATS, default=["bfloat16"])
    tune.add_argument("--axis", type=int, default=-1)
    tune.add_argument("--budget", type=float, default=120.0, help="in seconds, for all calls")
    tune.add_argument("--path", help="the file to add to")
    args = parser.parse_args(argv)
    if args.command == "check":
        return _check(standard_cases())
    try:
        return _tune(args)
    except (ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        parser.error(str(error) or "the shapes do not fit in memory")


if __name__ == "__main__":
    sys.exit(_main())
