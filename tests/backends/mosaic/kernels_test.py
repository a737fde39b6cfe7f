"""What the GPU kernels promise beyond right values, read from their PTX as it runs."""

import dataclasses
import functools
import re
import sys

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from numpy.testing import assert_array_equal

import pallas_reduce as pr
from benchmarks import traffic
from pallas_reduce._src.backends.mosaic.planner.kernel import Schedule, Staging
from pallas_reduce._src.check.cases import Case
from pallas_reduce._src.plan.hardware import GPUS
from tests.helpers import (
    assert_close,
    assert_same_bits,
    check_case,
    f64,
    in_float64,
    normal,
    python,
    require_toolchain,
    run_as_ptx,
)
from tools.ptx import emulator, harness, offline


def kernels_of(fn, *args):
    return [k for record in pr.explain(fn, *args, target="h100") for k in record.plan.kernels]


def backward(fn):
    def both(g, *args):
        y, pull = jax.vjp(fn, *args)
        return y, *pull(g)

    return both


class KernelTest(parameterized.TestCase):
    def setUp(self):
        require_toolchain()

    @parameterized.parameters(1, 3, 8, 33, 197, 768, 1023, 4097, 5120, 16384)
    def test_any_length_moves_each_byte_once(self, length):
        runs = check_case(Case("rms_norm", (11, length), "bfloat16"), "ptx")
        self.assertEqual([run.name for run in runs], ["rms_norm", "rms_norm_bwd"])
        for run in runs:
            x = run.buffers[0]
            self.assertBetween(x.loaded.total() / x.data.size, 1, 1.02)
            if length >= 1024 or length % 8 == 0:
                self.assertGreater(x.loaded[16] / x.loaded.total(), 0.98)

    @parameterized.parameters(
        ("layer_norm", 1536, 260),
        ("softmax", 1536, 260),
        ("layer_norm", 1031, 9),
        ("softmax", 33, 70),
        ("layer_norm", 40_001, 8),
        ("logsumexp", 270_001, 8),
    )
    def test_a_row_has_the_same_bits_alone_and_at_every_alignment(self, op, length, rows):
        dtype = "float32" if length == 1536 else "bfloat16"
        x, g, scale = (
            normal(0, rows, length, dtype=dtype),
            normal(1, rows, length),
            normal(2, length),
        )

        def both(g, x):
            # float32 results, so that rounding cannot hide a difference.
            fns = {
                "layer_norm": lambda x, s: pr.layer_norm(x, s, s),
                "softmax": lambda x, s: pr.softmax(x),
                "logsumexp": lambda x, s: x - pr.logsumexp(x),
            }
            y, dx, dscale = backward(pr.fuse(fns[op], out_dtype="float32"))(g, x, scale)
            return (y, dx), dscale

        whole, alone = run_as_ptx(both, g, x)[0][0], jax.jit(both)
        for i in range(rows - 8, rows):
            with harness.emulated():
                assert_same_bits(
                    alone(g[i : i + 1], x[i : i + 1])[0], [y[i : i + 1] for y in whole]
                )

    @parameterized.parameters(
        Case("layer_norm", (3, 20_000)),
        Case("softmax", (3, 20_003), "bfloat16", masked=True),
        Case("layer_norm", (2, 600, 16), axes=(1,)),
        Case("rms_norm", (40, 512)),
    )
    def test_every_staging_gives_the_same_bits(self, case):
        results = []
        for staging in Staging:
            adjust = functools.partial(dataclasses.replace, staging=staging, prefetch=0)
            result, runs = run_as_ptx(case.compute, *case.arguments, adjust=adjust)
            self.assertEqual({run.kernel.staging for run in runs}, {staging})
            results.append(result)
            assert_same_bits(result, results[0])
        self.assertLessEqual(case.excess(results[0]), 1)

    @parameterized.parameters(
        ((1100, 256), (-1,)),
        ((7, 1029), (-1,)),
        ((23, 8192), (-1,)),
        ((7, 20_000), (-1,)),
        ((9, 200, 64), (1,)),
    )
    def test_the_persistent_backward_prefetches_its_rows(self, shape, axes):
        def few_parts(kernel):
            if not kernel.problem.looped:
                return kernel
            return dataclasses.replace(
                kernel, parts=kernel.thread_groups * (1 + (shape[0] > 9)), prefetch=2
            )

        _, run = check_case(Case("layer_norm", shape, "bfloat16", axes), "ptx", adjust=few_parts)
        self.assertGreater(run.kernel.steps, 3)
        self.assertGreater(run.counts.lanes["cp"], 0)

    @parameterized.parameters(
        ((3, 6, 5, 4, 8), (1, 2, 4), (1, 1, 1, 4, 8)),  # Group norm, NHWC.
        ((3, 4, 24, 7, 7), (2, 3, 4), (1, 4, 24, 1, 1)),  # Group norm, NCHW.
        ((3, 6, 5, 16), (0, 1, 2), (1, 1, 1, 16)),  # Batch norm, NHWC.
        ((3, 16, 6, 4), (0, 2, 3), (1, 16, 1, 1)),  # Batch norm, NCHW.
        ((5, 300, 64), (2,), (5, 1, 64)),  # Batched weights.
        ((5, 30, 16), (1,), (1, 30, 16)),
    )
    def test_several_axes_and_partly_broadcast_weights(self, shape, axes, weight):
        def plain(x, scale, offset):
            return jax.nn.standardize(x, axes, epsilon=1e-6) * scale + offset

        args = normal(0, *shape), normal(1, *shape), normal(2, *weight), normal(3, *weight)
        got, runs = run_as_ptx(backward(functools.partial(pr.layer_norm, axis=axes)), *args)
        assert_close(got, in_float64(backward(plain), *args), atol=5e-5)
        self.assertLen(runs, 2)

    def test_columns_are_coalesced(self):
        for run in check_case(Case("softmax", (2, 1024, 128), "bfloat16", (1,)), "ptx"):
            for buffer in run.buffers:
                self.assertEqual(32 * buffer.sectors, buffer.data.size)

    @parameterized.parameters(100, 8192)
    def test_reductions_of_one_stage_share_their_barrier(self, length):
        def barriers(fn):
            _, (run,) = run_as_ptx(pr.fuse(fn), normal(0, 4, length))
            return run.launch.ptx.count("bar.sync"), run.kernel.shared_bytes

        # Pallas's own prologue has barriers too.
        none, one = barriers(jnp.abs), barriers(lambda x: (x.min(), x.max(), x.sum()))
        three = barriers(
            lambda x: jnp.abs(jnp.abs(x - x.max()) - x.min() * x.sum()).sum() * x.sum()
        )
        deep = barriers(lambda x: jnp.abs(x - jnp.abs(x - x.min() * x.max() * x.sum()).max()).sum())
        rounds = [count - none[0] for count, _ in (one, three, deep)]
        self.assertEqual(rounds, [1, 2, 3] if length > 1024 else [0, 0, 0])
        self.assertEqual(deep[1], one[1] if length > 1024 else 0)

    def test_nothing_is_copied_around_a_kernel(self):
        x = jax.ShapeDtypeStruct((64, 37, 1001), jnp.bfloat16)
        mask = jax.ShapeDtypeStruct(x.shape, bool)
        for fn in (
            lambda x, mask: pr.softmax(x, where=mask),
            lambda x, mask: pr.standardize(x, (0, 2)),
            lambda x, mask: jax.vmap(pr.center, 2, 2)(x),
            lambda x, mask: pr.any(mask, -1),
        ):
            compiled = offline.compile_for(fn, x, mask)
            self.assertIn("mosaic_gpu", compiled.as_text())
            self.assertEqual(traffic.hlo_traffic(compiled)[0], 1)

    def test_more_rows_than_a_second_grid_dimension_holds(self):
        x = normal(0, 280, 250, 4)
        assert_close(run_as_ptx(jax.vmap(pr.center), x)[0], x - f64(x).mean(-1, keepdims=True))

    @parameterized.parameters(
        ((2**20 + 3, 4099), 1),
        ((2**19 + 5, 4096), 1),
        ((2**17 + 1, 64, 512), 1),
        ((1, 2**32 + 24), 1),
    )
    def test_the_last_blocks_of_a_huge_array(self, shape, axis):
        """The arrays are zeros that take no memory, but for their last slab."""
        struct = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        is_flat = shape[0] == 1
        (kernel,) = kernels_of(
            pr.fuse(lambda x: x * 2 if is_flat else x - x.max(), axis=axis), struct
        )
        launch = harness.report_kernel(kernel).launch
        self.assertEqual(
            (launch.blocks, launch.threads, launch.cluster),
            (kernel.grid * kernel.cluster, kernel.block_threads, kernel.cluster),
        )
        buffers = [harness.blank(shape, struct.dtype, role) for role in ("input", "output")]
        tail = normal(0, *((1000,) if is_flat else shape[1:]), dtype="bfloat16")
        buffers[0].data[-tail.nbytes :] = tail.reshape(-1).view("u1")
        emulator.run(launch, buffers, range(kernel.grid - 8, kernel.grid))
        want = (f64(tail) * 2 if is_flat else f64(tail) - f64(tail).max(0)).astype(tail.dtype)
        assert_array_equal(buffers[1].data[-tail.nbytes :], want.reshape(-1).view("u1"))

    def test_the_harness_launches_as_pallas_does(self):
        case = Case("layer_norm", (70, 50257), "bfloat16")
        for kernel in kernels_of(case.compute, *case.arguments):
            report, assumed = harness.report_kernel(kernel), harness.compile_kernel(kernel)
            for field in ("blocks", "threads", "cluster"):
                self.assertEqual(getattr(report.launch, field), getattr(assumed, field))
            self.assertBetween(report.launch.shared_bytes - assumed.shared_bytes, 0, 1024)
            count = len(kernel.problem.operands) + len(kernel.buffers)
            self.assertEqual(report.parameters, list(range(count)))

    def test_results_keep_their_order_through_the_launch(self):
        """The harness replaces only Pallas's call, so this runs the code that orders them."""
        x = normal(0, 4, 64)
        fused = pr.fuse(lambda x: (x.min(), x.max(), x * 2, x + 1))
        with harness.emulated() as runs:
            got = jax.device_get(jax.jit(fused, donate_argnums=0)(jnp.array(x)))
        assert_close(got, (x.min(-1), x.max(-1), x * 2, x + 1))
        self.assertEqual([b.role for b in runs[0].buffers], ["both", "output", "output", "output"])

    def test_code_does_not_grow_with_the_row(self):
        for length in (2**17 + 1, 2**20, 2**30 + 7):
            x, scale = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((2, length), (length,)))
            for kernel in kernels_of(backward(pr.layer_norm), x, x, scale, scale):
                self.assertLess(len(harness.compile_kernel(kernel).module.code), 6000)


class HardwareTest(parameterized.TestCase):
    @parameterized.parameters(
        Case("layer_norm", (2, 100_003), "bfloat16"),
        Case("softmax", (2, 65536)),
        Case("layer_norm", (1, 3000, 16), axes=(1,)),
    )
    def test_plans_without_clusters(self, case):
        self.assertEqual({run.kernel.cluster for run in check_case(case, "ptx", gpu="l4")}, {1})

    @parameterized.parameters(name for name in GPUS if name != "h100")
    def test_each_gpu_compiles(self, name):
        require_toolchain()
        target, *schedules = python("-m", __name__, name).split()
        self.assertEqual(target.rstrip("a"), GPUS[name].architecture)
        missing = {Schedule.CLUSTER} if GPUS[name].cluster == 1 else set()
        self.assertEqual(set(schedules), set(Schedule) - missing)


def _compile_each_schedule(gpu):
    """A process compiles for one architecture, so this runs in its own."""

    def program(short, medium, weight, long, very_long, huge, columns):
        step = backward(pr.rms_norm)(medium, medium, weight)
        return step, *map(pr.center, (short, long, very_long)), pr.sum(huge), pr.center(columns, 0)

    streamed = 1_000_000 if GPUS[gpu].cluster > 1 else 120_000
    shapes = (999, 64), (900, 4096), (4096,), (3, 50257), (3, streamed), (2**21,), (100, 64)
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    records = pr.explain(program, *args, target=gpu)
    ptx = offline.dumped_ptx(lambda: offline.compile_for(program, *args, gpu=gpu))
    assert ptx.count(".entry") == sum(len(record.plan.kernels) for record in records)
    (target,) = set(re.findall(r"\.target (\w+)", ptx))
    print(target, *(record.schedule for record in records))


if __name__ == "__main__":
    _compile_each_schedule(sys.argv[1])
