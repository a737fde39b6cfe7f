"""Timing two plans against each other."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_reduce._src.plan.problem import cdiv

Arrays = Sequence[Array]
# Runs a plan once on each of several sets of operands, and returns each set's results.
Runnable = Callable[[], Sequence[Arrays]]

# A winner must be faster by this share, and by this many standard errors.
_LEAST_GAIN = 0.03
_STANDARD_ERRORS = 3
_SAMPLE_SECONDS = 0.002
# Several times the last cache of a GPU or a CPU, and so much that one dispatch does not count.
UNCACHED_BYTES = 256 * 2**20
_MOST_COPIES = 128


def copies_of(operands: Arrays, least_bytes: int) -> list[Arrays]:
    """The operands, with copies up to `least_bytes`, so that no run finds them in the cache."""
    size = max(sum(x.nbytes for x in operands), 1)
    count = min(cdiv(least_bytes, size), _MOST_COPIES)
    return [operands, *([jnp.copy(x) for x in operands] for _ in range(count - 1))]


def compile_over(run: Callable[[Arrays], Arrays], copies: Sequence[Arrays]) -> Runnable:
    """One executable for all the copies. The inner `jit` has the kernel written only once."""
    once = jax.jit(run)
    in_turn = jax.jit(lambda copies: [once(operands) for operands in copies])
    return functools.partial(in_turn.lower(copies).compile(), copies)


def _seconds(run: Runnable, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        results = run()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / calls


def speedup(challenger: Runnable, holder: Runnable, rounds: int) -> float:
    """How much faster the challenger is, or 1 if that is within the noise. The two take turns."""
    calls = max(int(_SAMPLE_SECONDS / min(_seconds(holder, 1) for _ in range(3))), 1)
    logs = []
    for i in range(rounds):
        times = {run: _seconds(run, calls) for run in (holder, challenger)[:: 1 if i % 2 else -1]}
        logs.append(float(np.log(times[holder] / times[challenger])))
    gain = statistics.median(logs)
    # The median's standard error, from the median absolute deviation.
    error = 1.86 * statistics.median(abs(x - gain) for x in logs) / rounds**0.5
    return float(np.exp(gain)) if gain > max(_LEAST_GAIN, _STANDARD_ERRORS * error) else 1.0
