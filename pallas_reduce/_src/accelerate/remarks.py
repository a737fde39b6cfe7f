"""What `accelerate` notes on a program's equations, for `explain` to read."""

from __future__ import annotations

import dataclasses

# The name of every cluster's program. No Python function has it, and equal clusters share it.
CLUSTER = "pr.accelerate"


@dataclasses.dataclass(frozen=True)
class Fused:
    """On the call of a cluster. `reason` is for wherever that holds no kernel."""

    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class LeftAlone:
    """On the first reduction of a cluster that stays as it was written."""

    reason: str
