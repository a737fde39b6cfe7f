"""Every plan that the tuner may try is right, and its judge tells right from wrong."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends import choice, planning
from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.check.cases import OPS, Case
from pallas_reduce._src.explain import report
from pallas_reduce._src.tuning import bounds, search, timing
from tests.helpers import (
    LONG,
    assert_close,
    assert_same_bits,
    require_toolchain,
)
from tests.tuning.fixtures import X
from tools.ptx import harness


def candidates_of(problem, target, backend):
    """The distinct valid plans one setting away from a back end's default."""
    found = {}
    for settings in search.variations({"backend": backend}):
        with contextlib.suppress(ValueError):
            found.setdefault(choice.planned(problem, target, settings), settings)
    return found


class CandidateTest(parameterized.TestCase):
    @parameterized.product(
        [
            dict(backend="mosaic", case=Case("layer_norm", (5, 2048), "bfloat16")),
            dict(backend="triton", case=Case("softmax", (9, 200))),
            dict(backend="llvm", case=Case("softmax", (2, 1001), "bfloat16")),
            *(
                dict(backend=backend, case=case)
                for backend in ("mosaic", "triton", "llvm") * bool(LONG)
                for case in (
                    Case("softmax", (3, 1031), "bfloat16"),
                    Case("layer_norm", (2, 100, 24), axes=(1,)),
                    Case("cross_entropy", (3, 5000)),
                    Case("rms_norm", (3, 9, 4, 16), axes=(1, 3)),
                )
            ),
        ]
    )
    def test_every_candidate_is_right(self, backend, case):
        is_cpu = backend == "llvm"
        if is_cpu:  # Chunk sizes differ only on a large array.
            case = dataclasses.replace(case, shape=(200 * case.shape[0], *case.shape[1:]))
        else:
            require_toolchain(backend)
        for problem, _, target in report.calls_in(
            case.compute, case.arguments, None if is_cpu else "h100"
        ):
            operands = search._operands(problem, signed=True)
            (plain,) = search._compile(planning.make_plan(FALLBACK, problem), target, [operands])()
            is_within_bounds = bounds.judge_for(problem, operands, plain)
            candidates = candidates_of(problem, target, backend)
            self.assertGreater(len(candidates), 3)
            for candidate, settings in candidates.items():
                with (
                    self.subTest(str(settings)),
                    contextlib.nullcontext([1]) if is_cpu else harness.emulated() as runs,
                ):
                    (got,) = jax.device_get(search._compile(candidate, target, [operands])())
                    self.assertNotEmpty(runs)
                    self.assertTrue(is_within_bounds(got))
                    for a, b in zip(got, plain, strict=True):
                        rtol = 2**-7 if a.itemsize == 2 else 2e-5
                        assert_close(a, b, rtol=rtol, atol=2e-5 * np.abs(np.float32(b)).max())


def judged(fn, *args):
    """For each call, the default plan's results and the tuner's judge of them."""
    for problem, requested, target in report.calls_in(fn, args, None):
        operands = search._operands(problem, signed=True)
        plans = (
            planning.make_plan(FALLBACK, problem),
            choice.choose(problem, requested, target).plan,
        )
        plain, ours = (search._compile(plan, target, [operands])()[0] for plan in plans)
        yield jax.device_get(ours), bounds.judge_for(problem, operands, plain)


class BoundsTest(parameterized.TestCase):
    @parameterized.parameters(
        Case(op, (64, 1000), ("float32", "bfloat16")[i % 2])
        for i, op in enumerate(OPS)
        if LONG or i % 3 != 1
    )
    def test_right_results_pass_and_a_small_error_does_not(self, case):
        with pr.use_backend("llvm"):
            calls = list(judged(case.compute, *case.arguments))
        for results, is_within_bounds in calls:
            self.assertTrue(is_within_bounds(results))
            y = results[0]
            if jnp.issubdtype(y.dtype, jnp.floating):
                # A product's bound grows with the length of the row.
                error = 2**-4 if case.op == "prod" else {1: 0.5, 2: 2**-4}.get(y.itemsize, 2e-4)
                largest = abs(y[np.isfinite(y)]).max()
                wrong = np.where(abs(y) == largest, y * (1 + error), y).astype(y.dtype)
                self.assertEqual(is_within_bounds([wrong, *results[1:]]), not y.any())

    @parameterized.parameters("bfloat16", "float16", "float32", "float64")
    def test_small_probabilities_count_as_much_as_large_ones(self, dtype):
        with jax.enable_x64(dtype == "float64"):
            (((y,), is_within_bounds),) = judged(
                pr.softmax, jax.ShapeDtypeStruct((64, 4096), dtype)
            )
        unit = {"float32": 1e-5, "float64": 1e-13}.get(dtype, float(jnp.finfo(dtype).eps))
        self.assertTrue(is_within_bounds([y]))
        self.assertFalse(is_within_bounds([np.where(y < y.max() / 33, 0, y).astype(y.dtype)]))
        smallest = y[y >= jnp.finfo(dtype).tiny].min()  # Subnormal numbers have fewer digits.
        for factor in (1 + 4 * unit, 1 - 4 * unit, np.nan):
            self.assertFalse(
                is_within_bounds([np.where(y == smallest, y * factor, y).astype(y.dtype)])
            )

    def test_a_gpus_operands_are_rotated_inside_one_executable(self):
        copies = timing.copies_of([jnp.asarray(X)], 5 * X.nbytes)
        self.assertLen({x.unsafe_buffer_pointer() for (x,) in copies}, 5)
        run = timing.compile_over(lambda xs: [pr.softmax(*xs)], copies)
        self.assertEqual(run.func.as_text().count("pallas_reduce_kernel"), 5)
        assert_same_bits(run(), [[pr.softmax(X)]] * 5)
