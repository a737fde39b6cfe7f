"""GB/s against row length, from a timed run's report."""

from __future__ import annotations

import pathlib
from typing import Any

from benchmarks.timed import MAIN_OPS


def draw(report: dict[str, Any], path: pathlib.Path, dtype: str = "bfloat16") -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5.5), layout="constrained")
    panels = figure.subplots(2, len(MAIN_OPS), sharex=True, sharey=True)
    rows = [
        r for r in report["rows"] if r["dtype"] == dtype and r["axis"] == -1 and r["shape"][0] > 1
    ]
    names = list(dict.fromkeys(name for r in rows for name in r["seconds"]))
    lines = {}
    for line, direction in zip(panels, ("forward", "forward + backward"), strict=True):
        line[0].set_ylabel("GB/s of floor bytes")
        for panel, op in zip(line, MAIN_OPS, strict=True):
            mine = [r for r in rows if (r["op"], r["direction"]) == (op, direction)]
            for i, name in enumerate(names):
                points = sorted(
                    (r["shape"][-1], r["floor_bytes"] / r["seconds"][name] / 1e9)
                    for r in mine
                    if name in r["seconds"]
                )
                if points:
                    style = "k:" if name == "copy" else f"C{i}o-"
                    (lines[name],) = panel.semilogx(*zip(*points, strict=True), style)
            panel.set_title(f"{op}, {direction}", fontsize=9)
    panels[0][0].set_ylim(bottom=0)
    labels = [{"ours": "pallas_reduce", "xla": "plain JAX"}.get(name, name) for name in lines]
    figure.legend(lines.values(), labels, loc="outside right center")
    figure.supxlabel("row length")
    figure.suptitle(f"{dtype} on {report['hardware']}, jax {report['jax']}")
    figure.savefig(path, dpi=80)
