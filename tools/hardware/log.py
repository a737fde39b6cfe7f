"""A group's results on disk: one line for each event, written at once, so a crash loses none."""

import json

STARTED, PASSED, FAILED, SKIPPED = "started", "passed", "FAILED", "skipped"


def write(path, check, status, note=""):
    with path.open("a") as file:
        print(json.dumps({"check": check, "status": status, "note": note}), file=file)


def read(path):
    """Each check's last event. A line that is still being written has no end yet."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {event["check"]: event for event in map(json.loads, lines)}
