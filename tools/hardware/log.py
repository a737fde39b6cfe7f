"""A group's results on disk: one line for each event, written at once, so a crash loses none."""

from __future__ import annotations

import json
import pathlib

STARTED = "started"
PASSED = "passed"
FAILED = "FAILED"
SKIPPED = "skipped"


def write(path: pathlib.Path, check: str, status: str, note: str = "") -> None:
    with path.open("a") as file:
        print(json.dumps({"check": check, "status": status, "note": note}), file=file)


def read(path: pathlib.Path) -> dict[str, dict[str, str]]:
    """Each check's last event. A line that is still being written has no end yet."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {event["check"]: event for event in map(json.loads, lines)}
