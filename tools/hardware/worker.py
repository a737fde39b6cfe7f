"""Runs the checks of one group that have no verdict yet. The supervisor starts it."""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import dataclasses
import pathlib
import re
import sys
import tempfile
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

import pallas_reduce as pr
from pallas_reduce._src.backends import catalog
from pallas_reduce._src.backends.base import Request, Split
from pallas_reduce._src.check.oracle import Expected
from pallas_reduce._src.check.programs import WholeProgram
from pallas_reduce._src.plan.hardware import GPUS
from pallas_reduce._src.plan.target import Target
from pallas_reduce._src.primitive import lowering
from tools.hardware import log
from tools.hardware.checks import Check, groups
from tools.ptx import buffers

# A race shows as bits that change from run to run.
_REPEATS = 3


class Card:
    """Compiles and runs checks on the default device."""

    repeats = _REPEATS

    def __init__(self, backend: str) -> None:
        self.backend = backend

    def lower(self, check: Check) -> jax.stages.Lowered:
        with pr.use_backend(self.backend):
            return jax.jit(check.fn, donate_argnums=check.donated).lower(*check.draw(0))

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        compiled = lowered.compile()
        buffers.check(compiled.as_text())
        return compiled

    def run(self, compiled: jax.stages.Compiled, arguments: Sequence[np.ndarray]) -> Any:
        return jax.device_get(compiled(*jax.device_put(arguments)))

    def dump(self, check: Check, folder: str) -> None:
        self.lower(check).compile({"xla_dump_to": folder})

    def compare(self, program: WholeProgram) -> tuple[float, str]:
        """Returns the worst error as a multiple of its bound, and a note with the times."""
        with pr.use_backend(self.backend):
            found = program.compare(is_large=True)
        excess = program.excess(found)
        ours, plain = (
            f"{(x.seconds or np.nan) * 1e3:.3f} ms in {(x.temporary_bytes or 0) / 2**20:.0f} MiB"
            for x in (found.ours, found.plain)
        )
        return excess, f"{excess:.2f} of the bound; {ours}, and plain JAX {plain}"


class Emulator(Card):
    """Compiles for an H100, and runs the PTX on the CPU."""

    repeats = 1

    def lower(self, check: Check) -> jax.stages.Lowered:
        from tools.ptx import harness

        with harness.emulated(backend=self.backend):
            lowered = super().lower(check)
        if "callback" not in lowered.as_text():
            raise AssertionError("the program has no emulated kernel")
        return lowered

    def dump(self, check: Check, folder: str) -> None:
        from tools.ptx import offline

        with pr.use_backend(self.backend):
            offline.compile_for(check.fn, *check.draw(0), compiler_options={"xla_dump_to": folder})

    def compare(self, program: WholeProgram) -> tuple[float, str]:
        """On small arrays, and with no times: they would be the emulator's."""
        from tools.ptx import harness

        h100 = Target("cuda", "h100", GPUS["h100"])
        with (
            harness.emulated(backend=self.backend) as runs,
            mock.patch.object(lowering, "target_on", lambda *_: h100),
        ):
            excess = program.excess(program.compare(is_large=False))
        if not runs:
            raise AssertionError("the program has no emulated kernel")
        return excess, f"{excess:.2f} of the bound"


def _kernels_in_a_graph(device: Card, check: Check) -> int:
    """The most custom calls in one of XLA's command buffers, which it replays as CUDA graphs."""
    with tempfile.TemporaryDirectory() as folder:
        device.dump(check, folder)
        paths = pathlib.Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        text = "".join(path.read_text() for path in paths)
    buffers = re.findall(r"kCommandBuffer.*\n((?:\s+\d+:.*\n)+)", text)
    return max((len(re.findall(r"\d: kCustomCall", found)) for found in buffers), default=0)


def _saved(folder: pathlib.Path, check: Check) -> pathlib.Path:
    return folder / (re.sub(r"\W+", "_", check.name) + ".npz")


def _bytes(results: Any) -> list[bytes]:
    return [y.tobytes() for y in jax.tree.leaves(results)]


def _against_float64(
    device: Card, check: Check, compiled: jax.stages.Compiled, args: argparse.Namespace
) -> tuple[float, str]:
    """Returns the worst error as a multiple of its bound, and a note."""
    worst = 0.0
    for seed in range(check.draws):
        first, *again = (device.run(compiled, check.draw(seed)) for _ in range(device.repeats))
        if any(_bytes(results) != _bytes(first) for results in again):
            return np.inf, "the bits change from run to run"
        worst = max(worst, check.excess(seed, first))
    if args.group not in ("triton", "barriers") and check in groups()["emulator"]:
        np.savez(_saved(args.folder, check), *(y.astype("f4") for y in jax.tree.leaves(first)))
    if check.graph_kernels and (found := _kernels_in_a_graph(device, check)) < check.graph_kernels:
        return np.inf, f"XLA put only {found} kernels into a graph"
    return worst, f"{worst:.2f} of the bound"


def _against_the_card(
    device: Card, check: Check, compiled: jax.stages.Compiled, args: argparse.Namespace
) -> tuple[float, str]:
    """The card's approximate instructions may move a result by part of its bound, and no more."""
    emulated = jax.tree.leaves(device.run(compiled, check.draw(0)))
    with np.load(_saved(args.folder, check)) as saved:
        pairs = list(zip(emulated, saved.values(), strict=True))
    worst = max(Expected(b.astype("f8"), np.abs(b).max() / 2).excess(a) for a, b in pairs)
    equal = np.mean([(a == b).mean() for a, b in pairs])
    return worst, f"{worst:.2f} of the bound, and {equal:.2%} of the values have the card's bits"


def _under_a_tool(
    device: Card, check: Check, compiled: jax.stages.Compiled, args: argparse.Namespace
) -> tuple[float, str]:
    """The tool's own verdict is the process's exit status."""
    worst = check.excess(0, device.run(compiled, check.draw(0)))
    return worst, f"{worst:.2f} of the bound"


_JUDGES = {"emulator": _against_the_card, "memcheck": _under_a_tool, "racecheck": _under_a_tool}


def _judge(
    device: Card,
    check: Check | WholeProgram,
    early: concurrent.futures.Future[jax.stages.Compiled] | None,
    args: argparse.Namespace,
) -> tuple[float, str]:
    if isinstance(check, WholeProgram):
        return device.compare(check)
    executable = early.result() if early else device.compile(device.lower(check))
    return _JUDGES.get(args.group, _against_float64)(device, check, executable, args)


def _compile_all(
    device: Card, checks: Sequence[Check]
) -> dict[str, concurrent.futures.Future[jax.stages.Compiled]]:
    """Lowering holds Python's lock, but the compilers run side by side."""
    compiled = {}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for check in checks:
            with contextlib.suppress(Exception):  # It is raised again when the check's turn comes.
                compiled[check.name] = pool.submit(device.compile, device.lower(check))
    return compiled


def _exchange_at_barriers() -> None:
    """From now on, every cluster has the exchange that only a tuned plan would choose."""
    from pallas_reduce._src.backends.mosaic.planner.kernel import Exchange

    record = catalog.BACKENDS["mosaic"]

    def configure(request: Request) -> Any:
        found = record.configure(request)
        is_split = isinstance(found, Split)
        return found if is_split else dataclasses.replace(found, exchange=Exchange.BARRIER)

    catalog.BACKENDS["mosaic"] = dataclasses.replace(record, configure=configure)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=list(groups()))
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--one-by-one", action="store_true", help="so that a crash has one cause")
    args = parser.parse_args()

    path = args.folder / f"{args.group}.jsonl"
    if args.group == "barriers":
        _exchange_at_barriers()
    backend = "triton" if args.group == "triton" else "mosaic"
    is_emulated = args.rehearse or args.group == "emulator"
    device = (Emulator if is_emulated else Card)(backend)
    done = log.read(path)
    checks = [
        c for c in groups()[args.group] if re.search(args.only, c.name) and c.name not in done
    ]
    kernels = [check for check in checks if isinstance(check, Check)]
    compiled = {} if args.one_by_one else _compile_all(device, kernels)
    for check in checks:
        log.write(path, check.name, log.STARTED)
        try:
            worst, note = _judge(device, check, compiled.get(check.name), args)
        except Exception as error:
            log.write(path, check.name, log.FAILED, f"{type(error).__name__}: {error}"[:1500])
            if isinstance(error, jax.errors.JaxRuntimeError):
                return 1  # A CUDA error spoils the process, so the others get a new one.
            continue
        log.write(path, check.name, log.PASSED if worst <= 1 else log.FAILED, note)
    return 0


if __name__ == "__main__":
    sys.exit(main())
