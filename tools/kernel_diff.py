"""Compares the PTX and the LLVM IR of the standard cases between two commits.

A change that should not touch the kernels must leave this empty. It exits with 1 if it is not.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import difflib
import io
import os
import pathlib
import subprocess
import sys
import tarfile
import tempfile

ROOT = pathlib.Path(__file__).parent.parent
BACKENDS = ("mosaic", "triton", "llvm")
_SHOWN_LINES = 12


def _package_at(commit: str | None, folder: pathlib.Path) -> pathlib.Path:
    """A folder that holds the package as of a commit, or as it is now for None."""
    if commit is None:
        return ROOT
    command = ["git", "-C", ROOT, "archive", "--end-of-options", commit, "pallas_reduce"]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        sys.exit(f"kernel_diff: {commit!r} is no commit: {done.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def dump(package: pathlib.Path, backend: str, folder: pathlib.Path, only: str) -> None:
    """In a process whose working folder, and so whose first import path, is `package`."""
    folder.mkdir(exist_ok=True)
    settings = {
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "PALLAS_REDUCE_TUNING": os.devnull + "/none",
    }
    command = [sys.executable, "-m", "tools.kernel_dump", backend, str(folder), f"--only={only}"]
    subprocess.run(command, cwd=package, env=os.environ | settings, check=True)


def differences(old: pathlib.Path, new: pathlib.Path) -> dict[str, list[str]]:
    """The changed lines of each file that differs between two folders, or that failed."""
    found = {}
    for name in sorted({path.name for folder in (old, new) for path in folder.iterdir()}):
        paths = old / name, new / name
        before, after = (p.read_text().splitlines() if p.exists() else [] for p in paths)
        if before != after:
            found[name] = list(difflib.unified_diff(before, after, lineterm="", n=0))[2:]
        elif after and after[0].startswith("FAILED"):
            found[name] = after
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.kernel_diff", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit; the default is HEAD")
    parser.add_argument("new", nargs="?", help="a commit; the default is the working tree")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--only", default="", help="a regular expression for the cases")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        scratch = pathlib.Path(temporary)
        packages = {
            side: _package_at(commit, scratch / f"{side} package")
            for side, commit in (("old", args.old), ("new", args.new))
        }
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            dumps = [
                pool.submit(dump, package, backend, scratch / side, args.only)
                for backend in args.backends
                for side, package in packages.items()
            ]
        if any(future.exception() for future in dumps):
            sys.exit("kernel_diff: the kernels could not be compiled.")
        count = len(list((scratch / "new").iterdir()))
        if not count:
            sys.exit(f"--only: no case matches {args.only!r}")
        found = differences(scratch / "old", scratch / "new")
    for name, lines in found.items():
        print(f"== {name}: {len(lines)} lines", *lines[:_SHOWN_LINES], sep="\n")
    print(f"{len(found)} of {count} cases differ.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
