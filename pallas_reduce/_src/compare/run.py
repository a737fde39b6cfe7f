"""`compare`: a user's step with kernels and in plain JAX, checked and timed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.compare import errors
from pallas_reduce._src.compare.contender import Contender
from pallas_reduce._src.compare.report import Comparison, Difference, Measurement
from pallas_reduce._src.explain import report
from pallas_reduce._src.frontend import config

# A sample queues calls until it lasts this long, so that one dispatch does not count.
_SAMPLE_SECONDS = 0.002
_MOST_CALLS = 32
_LEAST_ROUNDS = 5
_LEAST_SECONDS = 0.5
# A slow step gets fewer rounds.
_MOST_SECONDS = 30


def _check(step: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if not callable(step):
        raise TypeError(f"compare: step must be a function, but is a {type(step).__name__}.")
    for path, x in jax.tree.leaves_with_path({"args": args, "kwargs": kwargs}):
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            name = path[0].key + jax.tree_util.keystr(path[1:])
            raise TypeError(
                f"compare: {name} is a {type(x).__name__}, which has no values to run on. Pass"
                " arrays, outside any jit or grad. pr.explain needs only shapes."
            )


def _differences(ours: Contender, plain: Contender, say: Callable[[str], None]) -> list[Difference]:
    say("running with kernels")
    got = ours.results()
    say("running plain JAX")
    wanted = plain.results()
    if got is None or wanted is None:
        return []
    if got.keys() != wanted.keys():
        raise ValueError(
            "compare: step must return the same structure each time, but"
            f" {sorted(got.keys() ^ wanted.keys())[0]} came from only one of two calls."
        )
    return [errors.difference(name, got[name], wanted[name]) for name in wanted]


def _time(contenders: Sequence[Contender]) -> None:
    """They take turns, so that a busy machine slows both alike."""
    start = time.perf_counter()
    for x in contenders:
        x.take_sample(1)
    if (
        jax.process_count() > 1
    ):  # All processes must make the same calls, whatever their clocks say.
        for x in [*contenders] * _LEAST_ROUNDS:
            x.take_sample(1)
        return
    quickest = min((x.samples[0] for x in contenders if x.fits), default=_SAMPLE_SECONDS)
    calls = min(max(int(_SAMPLE_SECONDS / quickest), 1), _MOST_CALLS)
    rounds = 1
    while any(x.fits for x in contenders):
        elapsed = time.perf_counter() - start
        if elapsed > (_LEAST_SECONDS if rounds >= _LEAST_ROUNDS else _MOST_SECONDS):
            break
        for x in contenders[:: -1 if rounds % 2 else 1]:
            x.take_sample(calls)
        rounds += 1


def _measurement(x: Contender) -> Measurement:
    seconds = statistics.median(x.samples) if x.fits else None
    return Measurement(seconds, x.temporary_bytes, x.compile_seconds)


def compared(
    step: Callable[..., Any], args: Any, kwargs: dict[str, Any], say: Callable[[str], None]
) -> Comparison:
    """`compare`, which tells `say` of each of its five stages."""
    _check(step, args, kwargs)
    say("compiling with kernels")
    ours = Contender(config.current_backend(), step, args, kwargs)
    say("compiling plain JAX")
    plain = Contender(FALLBACK.name, step, args, kwargs)
    differences = _differences(ours, plain, say)
    say("timing")
    _time([ours, plain])
    kernels = sum(x.backend != FALLBACK.name for x in report.records_of(ours.step))
    device = jax.local_devices()[0].device_kind
    return Comparison(tuple(differences), _measurement(ours), _measurement(plain), kernels, device)


def compare(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `step(*args, **kwargs)` with kernels and in plain JAX: is it right, and did it help?

    Give it the step as you call it, with `accelerate` or this library's operations inside. It is
    compiled twice, the second time under `use_backend("xla")`, where `accelerate` rewrites nothing.
    The arguments stay as they are, even if the step donates them or changes a module's state. Its
    effects, such as printing, happen on every run. Progress goes to standard error.

    The result prints as a table. It has each result's relative error, and each way's time,
    temporary memory and compile time. If plain JAX does not fit in memory, it says so, and still
    measures the step with kernels.

    >>> def loss(x, w):
    ...     return (jax.nn.softmax(x @ w) * x).sum()
    >>> step = jax.jit(jax.value_and_grad(pr.accelerate(loss)))
    >>> found = pr.compare(step, jnp.sin(jnp.arange(512.0)).reshape(8, 64), jnp.eye(64))
    >>> [result.name for result in found.results], found.kernels, found.error < 1e-3
    (['result[0]', 'result[1]'], 2, True)
    """
    from tqdm import tqdm

    with tqdm(total=5, leave=False, bar_format="{desc} ({n}/{total}, {elapsed})") as bar:

        def say(stage: str) -> None:
            bar.n += 1
            bar.set_description_str(f"compare: {stage}")

        return compared(step, args, kwargs, say)
