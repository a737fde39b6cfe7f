"""What bounds a CPU kernel: its instructions, or main memory.

Each case runs twice on one core: on its large arrays, and as many calls on arrays that stay in the
L2 cache. Both do the same arithmetic. If the second is no faster, memory is not what holds it back.
"""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

from benchmarks import timed

# With their results and gradients, they fit in 512 KiB.
_CACHED_VALUES = 32000


def _repeated(fn: Callable[..., Any], times: int) -> Callable[..., Any]:
    def step(_: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        args = lax.optimization_barrier(state[0])  # Or XLA would call it only once.
        return args, fn(*args)

    return jax.jit(lambda *args: lax.fori_loop(1, times, step, (args, fn(*args)))[1])


def _pairs(only: str) -> Iterator[tuple[timed.Trial, timed.Trial]]:
    for dtype in ("float32", "bfloat16"):
        for op in timed.MAIN_OPS:
            for rows, length in timed.PEER_SHAPES:
                case = timed.Case(op, (rows, length), dtype)
                if not re.search(only, str(case)):
                    continue
                few = _CACHED_VALUES // length
                small = timed.Case(op, (few, length), dtype)
                for large, cached in zip(timed.trials(case), timed.trials(small), strict=True):
                    # One row would write a weight's gradient for each row, which the case does not.
                    if few > 1 or not large.backward:
                        yield large, cached


def shares(large: timed.Trial, cached: timed.Trial, budget: float) -> tuple[float, float]:
    """Of a copy's speed: as it is, and from the cache."""
    args, half = jax.jit(large.programs["draw"][0])()
    few, _ = jax.jit(cached.programs["draw"][0])()
    times = large.case.shape[0] // cached.case.shape[0]
    thunks: dict[str, timed.Thunk] = {
        "ours": functools.partial(jax.jit(large.programs["ours"][0]), *args),
        "copy": functools.partial(jax.jit(large.programs["copy"][0]), half),
        "cached": functools.partial(_repeated(cached.programs["ours"][0], times), *few),
    }
    seconds = timed.median_seconds(thunks, budget, 1, settles=True)
    return seconds["copy"] / seconds["ours"], seconds["copy"] / seconds["cached"]


def print_times(only: str, budget: float) -> None:
    print("| Case | Direction | Share of a copy's speed | The same from the cache |")
    found = []
    for large, cached in _pairs(only):
        found.append(shares(large, cached, budget))
        direction = "forward + backward" if large.backward else "forward"
        print(
            f"| {large.case} | {direction} | {found[-1][0]:.2f} | {found[-1][1]:.2f} |", flush=True
        )
    if found:
        real, ideal = map(statistics.median, zip(*found, strict=True))
        reached = statistics.median(a / b for a, b in found)
        print(f"Medians: {real:.2f}, and {ideal:.2f} from the cache. Of that speed: {reached:.2f}.")
