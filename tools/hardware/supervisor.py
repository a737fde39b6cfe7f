"""Running each group in a process of its own, which may crash or hang without costing the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pathlib
import signal
import subprocess
import time
from collections.abc import Callable

from tools.hardware import log

_POLL_SECONDS = 0.1
# The name under which a failure is logged that no single check can be blamed for.
PROCESS = "(the process)"


@dataclasses.dataclass(frozen=True)
class Job:
    """`command` logs a verdict for each of `checks` to `path`, and takes `--one-by-one`."""

    command: list[str]
    environment: dict[str, str]
    checks: list[str]
    path: pathlib.Path


def _run_once(
    job: Job, options: list[str], patience: float, deadline: Callable[[], float]
) -> str | None:
    """Returns what went wrong with the process, or None."""
    output = job.path.with_suffix(".log")
    with output.open("w") as file:
        process = subprocess.Popen(
            [*job.command, *options],
            env=os.environ | job.environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    events = log.read(job.path)
    changed = time.monotonic()
    fault = None
    try:
        while process.poll() is None and not fault:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            latest = log.read(job.path)
            if latest != events:
                events = latest
                changed = now
            is_running = any(event["status"] == log.STARTED for event in events.values())
            if now > deadline():
                fault = "out of time"
            elif is_running and now - changed > patience:
                fault = f"no result in {patience:g} s"
    finally:
        # The whole group, since a tool's child would otherwise keep the card busy.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if not fault and process.returncode:
        fault = f"exit status {process.returncode}: {output.read_text(errors='replace')[-1500:]}"
    return fault


def run(job: Job, patience: float, deadline: Callable[[], float]) -> None:
    """Starts the process again until every check has a verdict.

    Args:
      patience: the seconds that one check may take.
      deadline: gives the time, on the monotonic clock, at which to stop.
    """
    options = []
    while time.monotonic() < deadline() and set(job.checks) - set(log.read(job.path)):
        before = log.read(job.path)
        fault = _run_once(job, options, patience, deadline)
        after = log.read(job.path)
        new = [event for name, event in after.items() if name not in before]
        for event in new:
            if event["status"] == log.STARTED:
                log.write(job.path, event["check"], log.FAILED, fault or "it gave no verdict")
        if not new and not options and fault != "out of time":
            options = ["--one-by-one"]  # It died while compiling all at once.
        elif not new or (fault and all(event["status"] == log.PASSED for event in new)):
            log.write(job.path, PROCESS, log.FAILED, fault or "it ran no check")
            if not new:
                break
    for name in job.checks:
        if name not in log.read(job.path):
            log.write(job.path, name, log.FAILED, "not run")
