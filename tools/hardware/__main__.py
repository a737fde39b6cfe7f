"""Checks the kernels on an NVIDIA GPU, and saves each verdict as it comes.

With --rehearse the emulator stands in for the GPU, which proves these scripts and nothing else.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import os
import pathlib
import re
import shutil
import sys
import tempfile
import time

from tools.hardware import log, supervisor

_TOOLS = ("memcheck", "racecheck")
# These hold the results that the emulator is compared with.
_BEFORE_THE_EMULATOR = ("schedules", "loops", "clusters", "quantized")
# The last group is timed, so it waits until it has the card to itself.
_TIMED = "steps"


def _parse(groups: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.hardware", description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups, metavar="GROUP")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for checks' names")
    parser.add_argument("--out", type=pathlib.Path, default=os.environ.get("OUT", "results"))
    parser.add_argument("--limit", type=float, default=540, help="the seconds for everything")
    parser.add_argument("--patience", type=float, default=90, help="the seconds for one check")
    parser.add_argument(
        "--jobs", type=int, default=max(os.cpu_count() // 2, 2), help="groups that run at once"
    )
    return parser.parse_args()


def _job(
    group: str, checks: list[str], folder: pathlib.Path, args: argparse.Namespace
) -> supervisor.Job:
    command = [sys.executable, "-m", "tools.hardware.worker", group, str(folder)]
    command += [f"--only={args.only.pattern}", *(["--rehearse"] if args.rehearse else [])]
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if args.rehearse or group == "emulator":
        environment["JAX_PLATFORMS"] = "cpu"
    elif group in _TOOLS:
        # One allocation per array, so that the tool knows their bounds.
        environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        options = ["--tool", group, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = ["compute-sanitizer", *options, *command]
    return supervisor.Job(command, environment, checks, folder / f"{group}.jsonl")


def _why_skipped(group: str, args: argparse.Namespace) -> str | None:
    from pallas_reduce._src.backends import triton

    if group in _TOOLS and not args.rehearse and not shutil.which("compute-sanitizer"):
        return "compute-sanitizer is not on the PATH"
    return triton.unavailable() if group == "triton" else None


class _Report:
    """Prints each verdict once, and adds it to a file."""

    def __init__(self, jobs: dict[str, supervisor.Job], path: pathlib.Path) -> None:
        self.jobs = jobs
        self.path = path
        self.start = time.monotonic()
        self.statuses = {group: {} for group in jobs}
        path.write_text("")

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def update(self) -> None:
        for group, job in self.jobs.items():
            for name, event in log.read(job.path).items():
                if event["status"] != log.STARTED and name not in self.statuses[group]:
                    self.statuses[group][name] = event["status"]
                    seconds = time.monotonic() - self.start
                    self.say(
                        f"[{seconds:3.0f} s] {group}, {name}: {event['status']}, {event['note']}"
                    )

    def summarize(self) -> bool:
        """Returns whether nothing failed."""
        for group, statuses in self.statuses.items():
            found = set(statuses.values())
            worst = next(s for s in (log.FAILED, log.SKIPPED, log.PASSED) if s in found)
            self.say(f"{group}: {worst}")
        self.say(f"It took {time.monotonic() - self.start:.0f} s.")
        return not any(log.FAILED in statuses.values() for statuses in self.statuses.values())


def _run_all(jobs: dict[str, supervisor.Job], report: _Report, args: argparse.Namespace) -> None:
    deadline = time.monotonic() + args.limit
    futures = {}

    def run(group: str) -> None:
        if reason := _why_skipped(group, args):
            return log.write(jobs[group].path, supervisor.PROCESS, log.SKIPPED, reason)
        if group == "emulator":
            concurrent.futures.wait(futures[name] for name in _BEFORE_THE_EMULATOR if name in jobs)
        if group == _TIMED:
            concurrent.futures.wait(futures[name] for name in jobs if name != _TIMED)
        supervisor.run(jobs[group], args.patience, lambda: deadline)

    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        try:
            for group in jobs:
                futures[group] = pool.submit(run, group)
            while concurrent.futures.wait(futures.values(), timeout=0.5).not_done:
                report.update()
        finally:
            deadline = 0  # After an interrupt, this ends the processes.
    for future in futures.values():
        future.result()
    report.update()


def main() -> int:
    from tools.hardware.checks import groups

    args = _parse(list(groups()))
    if "emulator" in args.groups:
        args.groups = [*args.groups, *_BEFORE_THE_EMULATOR]
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for group, checks in groups().items():
            names = [check.name for check in checks if args.only.search(check.name)]
            if names and group in args.groups:
                jobs[group] = _job(group, names, pathlib.Path(folder), args)
        if not jobs:
            sys.exit(f"--only: no check matches {args.only.pattern!r}")
        report = _Report(jobs, args.out / "hardware.txt")
        _run_all(jobs, report, args)
    return 0 if report.summarize() else 1


if __name__ == "__main__":
    sys.exit(main())
