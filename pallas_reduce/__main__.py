"""`python -m pallas_reduce check`: every operation and schedule on this device, against float64."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Iterable, Sequence

import jax
import jaxlib
import numpy as np

import pallas_reduce as pr
from pallas_reduce._src.check.cases import Case, standard_cases

__all__: list[str] = []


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
            outcome = f"{ran:32}{excess:.2f}" + "  MISMATCH" * (excess > 1)
        except Exception as error:  # One broken case must not hide the others.
            excess, outcome = np.inf, f"FAILED: {type(error).__name__}: {error}"
        verdicts.append(excess <= 1)
        print(f"{case!s:52}{outcome}", flush=True)
    print(f"\n{sum(verdicts)} of {len(verdicts)} cases are within their bounds.")
    return 0 if all(verdicts) else 1


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pallas_reduce")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="run every operation and schedule against float64")
    parser.parse_args(argv)
    return _check(standard_cases())


if __name__ == "__main__":
    sys.exit(_main())
