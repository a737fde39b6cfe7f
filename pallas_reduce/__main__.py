"""The command line: `check` tests this device's results, and `tune` times plans on it."""

from __future__ import annotations

import argparse
import math
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

import pallas_reduce as pr
from pallas_reduce._src.check.cases import OPS, Case, standard_cases
from pallas_reduce._src.check.programs import WholeProgram, whole_programs
from pallas_reduce._src.compare import device_memory
from pallas_reduce._src.compat import probes
from pallas_reduce._src.plan import tuning_files

__all__: list[str] = []
_USUAL_OPS = ["softmax", "layer_norm", "rms_norm", "cross_entropy"]
_FLOATS = ["float16", "bfloat16", "float32", "float64"]
# The least that tuning holds for each value: operands, results, a reference and its bounds.
_BYTES_PER_VALUE = 16
_MOST_AXES = 32


def _judge_case(case: Case) -> tuple[float, str]:
    """Returns the error as a multiple of its bound, and how the case ran."""
    records = pr.explain(case.compute, *case.arguments)
    ran = ", ".join(f"{r.backend} {r.schedule or ''}".strip() for r in records)
    return case.excess(jax.jit(case.compute)(*case.arguments)), ran


def _judge_program(program: WholeProgram) -> tuple[float, str]:
    found = program.compare(is_large=jax.default_backend() != "cpu")
    return program.excess(found), f"{found.kernels} kernels, {found.speedup or math.nan:.2f}x"


def _passes(subject: Any, judge: Callable[[Any], tuple[float, str]]) -> bool:
    """Prints one line of the report."""
    try:
        excess, ran = judge(subject)
        outcome = f"{ran:32}{excess:.2f}{'' if excess <= 1 else '  MISMATCH'}"
    except Exception as error:  # One broken case must not hide the others.
        excess = np.inf
        outcome = f"FAILED: {type(error).__name__}: {error}"
    print(f"{subject!s:52}{outcome}", flush=True)
    return excess <= 1


def _print_what_is_off() -> None:
    off = [feature for feature in probes.FEATURES if feature.fault()]
    for feature in off:
        print(f"off: {feature.name}, so {feature.loss}. The cause: {feature.fault()}.")
    if not off:
        print("off: nothing. Every private name of JAX passes its probe.")


def _check(cases: Iterable[Case], programs: Iterable[WholeProgram]) -> int:
    device = jax.devices()[0]
    print(
        f"pallas_reduce {pr.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__},"
        f" numpy {np.__version__}, Python {platform.python_version()}\n"
        f"device: {device.device_kind} ({device.platform})"
    )
    _print_what_is_off()
    print(f"\n{'operation, against float64':52}{'forward, backward':32}error / bound")
    verdicts = [_passes(case, _judge_case) for case in cases]
    print(f"\n{'whole program, against plain JAX':52}{'speed-up':32}error / bound")
    verdicts += [_passes(program, _judge_program) for program in programs]
    print(f"\n{sum(verdicts)} of {len(verdicts)} cases are within their bounds.")
    return 0 if all(verdicts) else 1


def _check_shape(shape: tuple[int, ...], args: argparse.Namespace) -> None:
    name = "x".join(map(str, shape))
    if not -len(shape) <= args.axis < len(shape):
        raise ValueError(f"--axis {args.axis} is out of bounds for the shape {name}")
    if "gemv" in args.ops and len(shape) != 2:
        raise ValueError(f"gemv needs the shape of a matrix, such as 4096x1024, but got {name}")
    most = device_memory.total_bytes() // _BYTES_PER_VALUE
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
    commands.add_parser("check", help="test every operation, and some whole programs")
    tune = commands.add_parser("tune", help="time the plans for given shapes, and save the winners")
    tune.add_argument("shapes", nargs="+", type=_shape, metavar="SHAPE", help="such as 4096x1024")
    tune.add_argument("--ops", nargs="+", choices=list(OPS), default=_USUAL_OPS, metavar="OP")
    tune.add_argument("--dtypes", nargs="+", choices=_FLOATS, default=["bfloat16"])
    tune.add_argument("--axis", type=int, default=-1)
    tune.add_argument("--budget", type=float, default=120.0, help="in seconds, for all calls")
    tune.add_argument("--path", help="the file to add to")
    args = parser.parse_args(argv)
    if args.command == "check":
        return _check(standard_cases(), whole_programs())
    try:
        return _tune(args)
    except (ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        parser.error(str(error) or "the shapes do not fit in memory")


if __name__ == "__main__":
    sys.exit(_main())
