"""No GPU kernel loses its result beside a slice, or reads a buffer that it is writing.

`offline.compile_for` raises on either fault. These programs had them, or nearly.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import pallas_reduce as pr
from benchmarks import traffic
from pallas_reduce._src.backends import execute, mosaic
from pallas_reduce._src.primitive.buffers import slices
from tests.helpers import LONG, default_promotion, require_toolchain
from tests.primitive.alignment_test import bf16, int32, misaligned_slices
from tools.ptx import buffers, offline

ROWS = bf16(4, 256, 512)
THIN, WEIGHT = bf16(256, 128), bf16(128, 512)


def transformer(layers, x):
    def norm(x, scale):
        y = x.astype("float32")
        return (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6) * scale).astype(x.dtype)

    def layer(x, p):
        q, k, v = ((norm(x, p["g"]) @ p[n]).reshape(2, 256, 4, 64) for n in "qkv")
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k))
        return x + jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape), None

    with default_promotion():
        return lax.scan(layer, x, layers)[0].astype("float32").sum()


def step_by_step(fn):
    """For each i, writes `fn` of slice i of x into slice i of y."""

    def loop(y, x, *rest):
        def step(i, y):
            rows = lax.dynamic_index_in_dim(y if x is None else x, i, keepdims=False)
            return lax.dynamic_update_index_in_dim(y, fn(rows, *rest), i, 0)

        return lax.fori_loop(0, len(y), step, y)

    return loop


def shifted(x, source=None):
    return x.at[1:].set(pr.rms_norm((x if source is None else source)[:-1]))


def both_results(cache, x):
    first, second = pr.fuse(lambda row: (row - row.max(), row / row.sum()))(x)
    return cache.at[:256].set(first).at[128:384].set(second)


def through_a_reference(x):
    ref = jax.new_ref(x)
    ref[1:] = pr.rms_norm(ref[:-1])
    return jax.freeze(ref)


# A kernel could write over an operand, and has a slice beside it. Only a small one may be copied.
BESIDE_A_SLICE = {
    "a stacked result": (
        lambda xs, w: lax.map(lambda x: pr.softmax(x @ w), xs), bf16(4, 256, 128), WEIGHT,
    ),
    "merged products": (
        lambda a, b, w: (pr.softmax(a @ w), pr.softmax(b @ w)), THIN, bf16(512, 128), WEIGHT,
    ),
    "into a cache": (
        lambda cache, x, w: cache.at[256:512].set(pr.rms_norm(x @ w)),
        bf16(1024, 512), THIN, WEIGHT,
    ),
    "a small slice": (
        lambda x, w, scales: pr.rms_norm(x @ w, scales[1]), THIN, WEIGHT, bf16(4, 512),
    ),
    "atomics": (lambda xs: lax.map(lambda x: pr.max(x, axis=-1), xs), int32(3, 64, 2**20)),
}  # fmt: skip
# The array that is written may be one that the kernel reads, or has written.
OVERLAPPING = {
    "shifted rows": (shifted, bf16(257, 512)),
    "the same rows": (lambda x, w: x.at[2].set(pr.gemv(w, x[2])), bf16(8, 512), bf16(512, 512)),
    "all rows": (lambda x: x.at[0].set(pr.sum(x, 0)), bf16(64, 512)),
    "in a loop": (lambda x: step_by_step(pr.softmax)(x, None), ROWS),
    "through a no-op": (lambda x: shifted(x, x * 1), bf16(257, 512)),
    "through two casts": (
        lambda x: shifted(x, x.astype("float32").astype(x.dtype)), bf16(257, 512),
    ),
    "equal products": (lambda x, w: shifted(x @ w, x @ w), THIN, WEIGHT),
    "passed twice": (
        lambda x: lax.scan(lambda y, _: (shifted(y, x), None), x, length=2, unroll=2)[0],
        bf16(257, 512),
    ),
    "in a branch": (lambda x: lax.cond(True, shifted, jnp.add, x, x), bf16(257, 512)),
    "out of sight": (
        lambda x: jax.custom_batching.sequential_vmap(lambda x, y: x.at[1:].set(y))(
            x, pr.rms_norm(x[:-1])
        ),
        bf16(257, 512),
    ),
    "two results": (both_results, bf16(512, 128), THIN),
    "a reference": (through_a_reference, bf16(257, 512)),
}  # fmt: skip
# It is another array, so the kernel writes straight into it.
APART = {
    "two arguments": (shifted, bf16(257, 512), bf16(257, 512)),
    "in a loop": (step_by_step(pr.softmax), ROWS, ROWS),
}


def compiled(fn, *args):
    program = offline.compile_for(lambda *xs: fn(*xs), *args)
    assert not misaligned_slices(program)
    return program


def moved(program):
    return traffic.hlo_traffic(program)[1]


def without_any_barrier():
    return mock.patch.object(lax, "optimization_barrier", lambda x: x)


def unaware_of_slices():
    return mock.patch.multiple(
        slices, read_as_slices=lambda _: set(), written_as_slices=lambda _: set()
    )


class BesideASliceTest(parameterized.TestCase):
    def setUp(self):
        require_toolchain()

    @parameterized.parameters(list(BESIDE_A_SLICE))
    def test_no_large_array_is_copied(self, name):
        ours = compiled(*BESIDE_A_SLICE[name])
        with without_any_barrier(), mock.patch.object(buffers, "check"):
            unguarded = compiled(*BESIDE_A_SLICE[name])
        self.assertLessEqual(moved(ours), moved(unguarded) * 1.01)
        self.assertEqual("operand_aliasing" in ours.as_text(), name == "a small slice")

    @parameterized.parameters(list(BESIDE_A_SLICE))
    def test_the_result_is_written_even_if_no_slice_is_foreseen(self, name):
        with unaware_of_slices():
            text = compiled(*BESIDE_A_SLICE[name]).as_text()
        self.assertRegex(text, "mosaic_gpu.*output_to_operand_aliasing")

    @parameterized.parameters("a stacked result", "merged products", "atomics")
    def test_the_check_finds_a_lost_result(self, name):
        with (
            unaware_of_slices(),
            without_any_barrier(),
            self.assertRaisesRegex(buffers.BufferFault, "overwrites an operand inside"),
        ):
            compiled(*BESIDE_A_SLICE[name])

    def test_a_scanned_training_step(self):
        layers = {n: bf16(4, 256, 256) for n in "qkv"} | {"g": bf16(4, 256)}
        text = compiled(jax.grad(pr.accelerate(transformer)), layers, bf16(2, 256, 256)).as_text()
        self.assertGreaterEqual(text.count('target="mosaic_gpu'), 2)


class OverlapTest(parameterized.TestCase):
    def setUp(self):
        require_toolchain("triton" if mosaic.unavailable() else "mosaic")

    @parameterized.parameters(list(OVERLAPPING))
    def test_a_kernel_never_writes_what_it_reads(self, name):
        self.assertEqual(buffers.faults(compiled(*OVERLAPPING[name]).as_text()), [])

    @parameterized.parameters("shifted rows", "all rows", "in a loop", "equal products")
    def test_the_check_finds_an_overlap(self, name):
        require_toolchain()
        with (
            mock.patch.object(execute, "_on_a_boundary", lambda array, *_: array),
            self.assertRaisesRegex(buffers.BufferFault, "reads and writes one buffer"),
        ):
            compiled(*OVERLAPPING[name])

    @parameterized.parameters(list(APART))
    def test_another_array_is_written_with_no_copy(self, name):
        ours = compiled(*APART[name])
        with without_any_barrier():
            self.assertEqual(moved(ours), moved(compiled(*APART[name])))

    def test_a_result_can_be_updated_with_no_copy(self):
        x, y = THIN, bf16(16, 128)
        program = compiled(lambda x, y: pr.softmax(x).at[16:32].set(y), x, y)
        self.assertEqual(moved(program), 2 * 2 * (x.size + y.size))


def random_program(rng):
    """Kernels, products, slices and writes of arrays of [64, 1000], whose rows are misaligned."""

    def window(size):
        start = int(rng.choice([0, 1, 16, 64 - size]))
        return slice(start, start + size)

    def draw(depth):
        kernel = [pr.softmax, pr.center][rng.integers(2)]
        read, written = window(32), window(32)

        def both(rows, b):
            wide, narrow = pr.fuse(lambda row: (row - row.max(), row.sum()))(rows)
            return (b * narrow.max().astype(b.dtype)).at[written].set(wide.astype(b.dtype))

        steps = [
            lambda a, b, w: kernel(a),
            lambda a, b, w: kernel(a @ w),
            lambda a, b, w: a @ w,
            lambda a, b, w: a * 1,
            lambda a, b, w: both(a[read], b),
            lambda a, b, w: a.at[written].set(kernel(b[read])),
            lambda a, b, w: a.at[written].set(kernel(a[read])),
            lambda a, b, w: a.at[written].set(kernel(b[read] @ w)),
            lambda a, b, w: jnp.concatenate([a, b])[read.start : read.start + 64],
            lambda a, b, w: lax.map(kernel, a.reshape(4, 16, -1)).reshape(a.shape),
        ]
        if depth:
            inner, unroll = chain(depth - 1), int(rng.integers(1, 3))
            steps += [
                lambda a, b, w: lax.fori_loop(
                    0, 2, lambda _, xs: inner(*xs, w), (a, b), unroll=unroll
                )[0],
                lambda a, b, w: jax.custom_batching.sequential_vmap(inner)(a, b, w)[0],
            ] * 2
        return steps[rng.integers(len(steps))]

    def chain(depth):
        steps = [(draw(depth), *rng.integers(i + 2, size=2)) for i in range(3)]

        def run(a, b, w):
            arrays = [a, b]
            for step, i, j in steps:
                arrays.append(step(arrays[i], arrays[j], w))
            return arrays[-1], arrays[-2]

        return run

    return chain(1)


class PropertyTest(parameterized.TestCase):
    @parameterized.parameters(range(LONG or 3))
    def test_random_programs_have_no_fault(self, seed):
        require_toolchain()
        program = random_program(np.random.default_rng(seed))
        x = bf16(64, 1000)
        found = offline.compile_for(
            lambda a, b, w: (*program(a, b, w), pr.softmax(b)),
            *(x, x, bf16(1000, 1000)),
            donate_argnums=[(), 0, (0, 1)][seed % 3],
        )
        self.assertEqual(misaligned_slices(found), [])
