"""The tests that need an NVIDIA GPU. They use only JAX and NumPy, and each part is a process.

With --rehearse the emulator stands in for the GPU, which proves this script and nothing else.
"""

import argparse
import contextlib
import os
import pathlib
import re
import shutil
import subprocess
import sys

import numpy as np

_SECONDS = {"float64": 90, "emulator": 55, "triton": 30, "sanitizer": 45}


def _results(case, emulate, backend="mosaic"):
    import jax

    import pallas_reduce as pr
    from tests.ptx import harness

    with harness.emulated(backend=backend) if emulate else pr.use_backend(backend):
        return jax.device_get(jax.jit(case.compute)(*case.arguments))


def _cases(args):
    from pallas_reduce._src.check.cases import Case, standard_cases

    # Many rows, so that the persistent backward loops and prefetches.
    loops = [Case("layer_norm", shape, "bfloat16") for shape in ((9000, 768), (40, 50257))]
    return [case for case in (*loops, *standard_cases()) if re.search(args.only, str(case))]


def _saved(args, case):
    return args.out / (re.sub(r"\W+", "_", str(case)) + ".npz")


def _is_in_sample(case):
    """One case of each schedule."""
    return case.op == "layer_norm" and not case.masked and np.prod(case.shape) < 1_200_000


def _against_float64(args, case):
    results = _results(case, args.rehearse)
    if _is_in_sample(case):
        np.savez(_saved(args, case), *(y.astype("f4") for y in results))
    return case.excess(results)


def _against_emulator(args, case):
    """The GPU's approximate instructions may move a result by part of its bound, and no more."""
    from pallas_reduce._src.check.oracle import Expected

    with np.load(_saved(args, case)) as saved:
        pairs = list(zip(_results(case, True), saved.values(), strict=True))
    _saved(args, case).unlink()
    print(f"  {np.mean([(a == b).mean() for a, b in pairs]):.2%} of the values have equal bits")
    return max(Expected(b.astype("f8"), np.abs(b).max() / 2).excess(a) for a, b in pairs)


def _run_part(args):
    cases, failures = _cases(args), 0
    if args.part != "float64":
        cases = list(filter(_is_in_sample, cases))
    for case in cases:
        try:
            if args.part in ("sanitizer", "triton"):
                backend = "triton" if args.part == "triton" else "mosaic"
                excess = case.excess(_results(case, args.rehearse, backend))
            else:
                excess = (_against_float64 if args.part == "float64" else _against_emulator)(
                    args, case
                )
        except Exception as error:
            print(f"{type(error).__name__}: {error}"[:2000])
            excess = np.inf
        print(f"{case}: {excess:.2f} of the bound", "FAILED" * (excess > 1), flush=True)
        failures += excess > 1
    return int(failures > 0 or not cases)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.hardware", description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    parser.add_argument("--out", type=pathlib.Path, default=os.environ.get("OUT", "results"))
    parser.add_argument(
        "--part", choices=list(_SECONDS), help="run this part alone, in this process"
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.part:
        return _run_part(args)

    verdicts, sanitizer = {}, shutil.which("compute-sanitizer")
    for part, seconds in _SECONDS.items():
        command = [sys.executable, "-m", "tests.hardware", *sys.argv[1:], "--part", part]
        settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if part == "emulator" or args.rehearse:
            settings["JAX_PLATFORMS"] = "cpu"
        if part == "sanitizer":
            if args.rehearse or not sanitizer:
                verdicts[part] = "skipped"
                continue
            # One allocation per array, so that the tool knows their bounds.
            settings["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
            command = [sanitizer, "--error-exitcode", "1", "--report-api-errors", "no", *command]
        verdicts[part] = "FAILED: out of time"
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = subprocess.run(command, env=os.environ | settings, timeout=seconds).returncode
            verdicts[part] = "FAILED" if status else "passed"
    summary = "".join(f"{part}: {verdict}\n" for part, verdict in verdicts.items())
    (args.out / "hardware.txt").write_text(summary)
    print(summary, end="")
    return int("FAILED" in summary)


if __name__ == "__main__":
    sys.exit(main())
