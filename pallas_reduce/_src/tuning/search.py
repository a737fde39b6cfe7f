"""Timing the valid plans of each call on this device, and keeping the winners."""

from __future__ import annotations

import dataclasses
import functools
import os
import pathlib
import stat
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_reduce._src import compat
from pallas_reduce._src.backends import choice, execute, planning
from pallas_reduce._src.backends.catalog import BACKENDS, FALLBACK, OPTIONS
from pallas_reduce._src.explain import report
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.passes import marks
from pallas_reduce._src.plan import dots, tuning_files
from pallas_reduce._src.plan.plan import Plan
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.plan.target import Target
from pallas_reduce._src.plan.tuning_files import Settings
from pallas_reduce._src.tuning import bounds, timing
from pallas_reduce._src.tuning.timing import Runnable

_SCREENING_ROUNDS = 7
_DECIDING_ROUNDS = 25


@dataclasses.dataclass(frozen=True)
class Tuned:
    """One call's outcome. `plan` is None where the default stays."""

    name: str
    shape: tuple[int, ...]
    plan: Settings | None
    speedup: float
    tried: int
    rejected: tuple[str, ...]


def _operands(problem: Problem, *, signed: bool) -> list[Array]:
    """Per-row values are positive, since they may stand for a saved variance or sum."""
    rng = np.random.default_rng(0)
    arrays = []
    for x in problem.operands:
        values: np.ndarray = rng.random(problem.stored_shape(x), np.float32)
        if dtypes.is_inexact(x.dtype):
            values = values * 4 - 2 if signed and x.is_row else values + 0.5
        else:
            values = values < 0.8 if x.dtype == dtypes.BOOL else values * min(problem.length, 7)
        arrays.append(jnp.asarray(values.astype(x.dtype)))
    return arrays


def _compile(plan: Plan, target: Target, copies: Sequence[Sequence[Array]]) -> Runnable:
    with compat.unchecked_types():
        return timing.compile_over(functools.partial(execute.execute, plan, target), copies)


def variations(settings: Settings) -> Iterator[Settings]:
    """One setting changed at a time. Settings take turns, so a short budget reaches them all."""
    options = OPTIONS[settings["backend"]]
    for i in range(max(map(len, options.values()), default=0)):
        yield from ({**settings, name: values[i]} for name, values in options.items() if values[i:])


class _Search:
    """Climbs from each back end's default plan to faster neighbours."""

    def __init__(self, problem: Problem, target: Target, default: Plan) -> None:
        self.problem = problem
        self.target = target
        reference = planning.make_plan(FALLBACK, problem)
        for signed in (True, False):  # A program with a logarithm may need positive rows.
            operands = _operands(problem, signed=signed)
            (plain,) = _compile(reference, target, [operands])()
            if all(np.isfinite(np.asarray(y).astype("f4")).all() for y in plain):
                break
        self.is_within_bounds = bounds.judge_for(problem, operands, plain)
        # A CPU's operands are often in its cache in real programs too, but a model's weights not.
        is_cached = target.platform == "cpu" and not reference.kernels[0].problem.graph.dots
        self.copies = timing.copies_of(operands, 0 if is_cached else timing.UNCACHED_BYTES)
        self.default = self.leader = _compile(default, target, self.copies)
        self.best: Settings | None = None
        self.seen = {default}
        self.rejected: list[str] = []

    def consider(self, settings: Settings) -> bool:
        """Returns whether these settings take the lead."""
        try:
            candidate = choice.planned(self.problem, self.target, settings)
        except ValueError:
            return False
        if candidate in self.seen:
            return False
        self.seen.add(candidate)
        try:
            run = _compile(candidate, self.target, self.copies)
            fault = None if self.is_within_bounds(run()[0]) else "gave a wrong result"
        except Exception as error:  # Compilers raise all kinds.
            fault = f"failed with {type(error).__name__}: {error}"
        if fault:
            self.rejected.append(
                f"{self.problem.graph.name}{list(self.problem.shape)} on {self.target.device}"
                f" {fault}. To reproduce: pr.tune(fn, *args, candidates=[{dict(settings)}])"
            )
            warnings.warn(f"pallas_reduce: {self.rejected[-1]}", RuntimeWarning, stacklevel=2)
            return False
        leads = timing.speedup(run, self.leader, _SCREENING_ROUNDS) > 1
        if leads:
            self.best = settings
            self.leader = run
        return leads

    def climb(self, starts: Sequence[Settings], *, varies: bool) -> Iterator[None]:
        """Yields after each candidate."""
        queue = [*starts, *(s for start in starts if varies for s in variations(start))]
        while queue:
            tried = len(self.seen)
            if self.consider(settings := queue.pop(0)) and varies:
                queue[len(starts) : len(starts)] = variations(settings)
            if len(self.seen) > tried:
                yield

    def decide(self) -> Tuned:
        """Measures the leader afresh, as the best of many trials is partly the luckiest."""
        gain = timing.speedup(self.leader, self.default, _DECIDING_ROUNDS) if self.best else 1.0
        plan = self.best if gain > 1 else None
        name = self.problem.graph.name
        return Tuned(name, self.problem.shape, plan, gain, len(self.seen), tuple(self.rejected))


@dataclasses.dataclass(frozen=True)
class _Call:
    """One distinct call, and the back ends that it may take."""

    key: tuning_files.Key
    problem: Problem
    target: Target
    default: Plan
    backends: list[str]


def _tunable_calls(fn: Callable[..., Any], args: Sequence[Any]) -> list[_Call]:
    calls = {}
    for problem, requested, target in report.calls_in(fn, args, None):
        default = choice.choose(problem, requested, target, tuned=False).plan
        # Kernels that must agree on the bits of a function cannot change their back end alone.
        is_free = requested == "auto" and problem.graph.whole is None
        names = list(BACKENDS) if is_free else [default.backend]
        backends = [name for name in names if not choice.why_not(BACKENDS[name], problem, target)]
        is_product = dots.is_matrix_product(problem.with_graph(marks.mark(problem.graph)))
        is_left_to_xla = is_product and default.backend == FALLBACK.name
        if problem.size and backends != [FALLBACK.name] and not is_left_to_xla:
            key = tuning_files.key_of(problem.collapsed(), target.device)
            calls[key] = _Call(key, problem, target, default, backends)
    return list(calls.values())


def _starts(call: _Call) -> list[Settings]:
    """An earlier winner comes first, so that a short budget cannot drop it untried."""
    earlier = tuning_files.look_up(call.key, OPTIONS)
    names = sorted(call.backends, key=lambda name: name != call.default.backend)
    defaults: list[Settings] = [{"backend": name} for name in names]
    return [earlier.settings, *defaults] if earlier else defaults


def _save(call: _Call, result: Tuned, path: pathlib.Path, *, has_tried_the_earlier: bool) -> None:
    """Saves a winner, or the default in place of an earlier winner that has now lost."""
    earlier = tuning_files.look_up(call.key, OPTIONS)
    has_lost = has_tried_the_earlier and earlier and earlier.settings["backend"] in call.backends
    if result.plan or has_lost:
        settings = result.plan or {"backend": call.default.backend}
        tuning_files.save(path, call.key, result.name, settings, OPTIONS)


def _check(budget: float, candidates: Sequence[Settings] | None) -> None:
    if not isinstance(budget, int | float) or not 0 < budget < np.inf:
        raise ValueError(f"tune: budget must be a positive number of seconds, but is {budget!r}.")
    for settings in candidates or ():
        try:
            tuning_files.check_settings(settings, OPTIONS)
        except ValueError as error:
            raise ValueError(f"tune: among the candidates, {error}.") from None


def _destination(path: str | os.PathLike[str] | None) -> pathlib.Path:
    """Refuses now what could not be saved to after the search."""
    if path is None:
        return tuning_files.default_path()
    try:
        destination = pathlib.Path(path).expanduser().absolute()
        status = os.stat(destination)
    except FileNotFoundError:
        return destination
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"tune: path {os.fspath(path)!r} cannot be used: {error}") from None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"tune: path {os.fspath(path)!r} must name a file.")
    return destination


def tune(
    fn: Callable[..., Any],
    *args: Any,
    budget: float = 60.0,
    path: str | os.PathLike[str] | None = None,
    candidates: Sequence[Settings] | None = None,
    progress: bool = True,
) -> list[Tuned]:
    """Times the valid plans of every call in `fn(*args)` on this device, and saves the winners.

    Only the arguments' shapes matter: each call runs on random data of its own. Pass a gradient to
    tune backward calls too. A candidate must keep the documented bounds against float64, and
    replaces the default only if it wins by more than the noise.
    JAX's caches are cleared afterwards.

    Returns one record per distinct call, with the fields `name`, `plan` (None if the default
    stays), `speedup` and `rejected`.

    Args:
      budget: the seconds after which no new candidate starts, shared among the calls.
      path: the file to add to. The default is `PALLAS_REDUCE_TUNING`, or else one in the user's
        cache folder. Other processes find any other file through that variable.
      candidates: plans to try in place of the search, as they stand in the file.
      progress: whether to show a progress bar.

    >>> pr.tune(lambda x: x + 1, jnp.ones(3), progress=False)
    []
    """
    from tqdm import tqdm

    _check(budget, candidates)
    destination = _destination(path)
    calls = _tunable_calls(fn, args)
    results: list[Tuned] = []
    start = time.monotonic()
    bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=budget, disable=not progress or not calls, bar_format=bar_format) as bar:
        for call in calls:
            bar.set_description_str(f"tuning {call.problem.graph.name}")
            now = time.monotonic()
            deadline = now + (start + budget - now) / (len(calls) - len(results))
            search = _Search(call.problem, call.target, call.default)
            starts = _starts(call) if candidates is None else candidates
            allowed = [settings for settings in starts if settings["backend"] in call.backends]
            for _ in search.climb(allowed, varies=candidates is None):
                bar.update(min(time.monotonic() - start, budget) - bar.n)
                if time.monotonic() > deadline:
                    break
            results.append(search.decide())
            _save(call, results[-1], destination, has_tried_the_earlier=candidates is None)
        bar.update(budget - bar.n)
    if results:
        jax.clear_caches()
    return results
