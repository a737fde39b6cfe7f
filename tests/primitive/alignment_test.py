"""Mosaic refuses an array that does not start on a 256-byte boundary, and XLA may hand it a slice.

These tests read the slices from programs compiled for an H100.
"""

import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import mlir

import pallas_reduce as pr
from pallas_reduce._src.backends import execute
from pallas_reduce._src.compat import modules
from tests.helpers import require_toolchain
from tools.ptx import offline


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def int32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def from_flat_parameters(flat, x):
    _, unravel = ravel_pytree([jnp.zeros(n, flat.dtype) for n in (3, 1024)])
    return pr.rms_norm(x, unravel(flat)[1])


def scanned(fn):
    return lambda xs: lax.scan(lambda _, x: (None, fn(x)), None, xs)[1]


def in_a_loop(x):
    def body(i, y):
        rows = lax.dynamic_slice_in_dim(x, i, 16)
        return lax.dynamic_update_slice_in_dim(y, pr.softmax(rows), i, 0)

    return lax.fori_loop(0, 9, body, x)


def beside_an_equal_call(hide):
    """JAX lowers equal calls once, and the first of these two is aligned."""
    return lambda x, y: (pr.softmax(x), hide(lambda y: pr.softmax(y[1:]))(y))


def as_a_primitive(fn):
    """Only its lowering rule calls `fn`, as in another library."""
    primitive = Primitive("foreign")
    primitive.def_abstract_eval(lambda x: x.update(shape=(x.shape[0] - 1, *x.shape[1:])))
    mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=False))
    return primitive.bind


def as_a_solver(fn):
    return lambda y: lax.custom_linear_solve(lambda x: x, y[:-1], lambda _, x: fn(y) + x)


def unrolled(x, y):
    """The second step's carry is the first one's slice."""
    step = lambda carry, _: (y[1:], pr.softmax(carry))  # noqa: E731
    return lax.scan(step, x, length=2, unroll=2)[1]


ODD, LOGITS = bf16(1025, 1000), bf16(1024, 32000)
# In each of these, a slice starts off a boundary, though its size is a multiple of 256 bytes.
MISALIGNED = {
    "next tokens": (lambda z, t: pr.cross_entropy(z, t[1:]), LOGITS, int32(1025)),
    "a batch of one": (
        lambda z, t: pr.cross_entropy(z[None], t[:, 1:]), LOGITS, int32(1, 1025),
    ),
    "backward": (
        jax.grad(lambda z, t: pr.cross_entropy(z, t[1:]).sum()), LOGITS, int32(1025),
    ),
    "odd rows": (lambda x: pr.softmax(x[1:]), ODD),
    "a flat slice": (lambda x: pr.softmax(x[3:].reshape(1024, 1024)), bf16(2**20 + 3)),
    "a slice of a slice": (lambda x: pr.softmax(x[1:][:2**20].reshape(-1, 1024)), bf16(2**21)),
    "through a no-op": (lambda x: pr.softmax(x[1:] * 1), ODD),
    "through a transposition": (lambda x: pr.softmax(x.T[:, 1:].T), ODD),
    "through jit": (lambda x: jax.jit(pr.softmax)(jax.jit(lambda x: x[1:])(x)), ODD),
    "through cond": (lambda x: lax.cond(True, pr.softmax, pr.center, x[1:]), ODD),
    "through one step": (lambda x: scanned(pr.softmax)(x[None, 1:]), ODD),
    "a weight": (from_flat_parameters, bf16(1027), bf16(64, 1024)),
    "split": (lambda x: pr.softmax(jnp.split(x, [1])[1]), ODD),
    "a traced start": (lambda x, i: pr.softmax(lax.dynamic_slice_in_dim(x, i, 16)), ODD, int32()),
    "into a slice": (lambda y, x: y.at[1:].set(pr.softmax(x)), ODD, bf16(1024, 1000)),
    "into a traced slice": (
        lambda y, x, i: lax.dynamic_update_slice_in_dim(y, pr.softmax(x), i, 0),
        ODD, bf16(16, 1000), int32(),
    ),
    "into a flat slice": (
        lambda y, x: lax.dynamic_update_slice(y, pr.softmax(x).ravel(), [3]),
        bf16(2**21), bf16(1024, 1024),
    ),
    "losses into a slice": (
        lambda y, z, t: lax.dynamic_update_slice(y, pr.cross_entropy(z, t), [1]),
        jax.ShapeDtypeStruct((1025,), "float32"), LOGITS, int32(1024),
    ),
    "in a loop": (in_a_loop, ODD),
    "odd steps": (scanned(pr.softmax), bf16(5, 3, 1000)),
    "inside custom_vmap": (beside_an_equal_call(sequential_vmap), bf16(1024, 1000), ODD),
    "inside a solver": (beside_an_equal_call(as_a_solver), bf16(1024, 1000), ODD),
    "inside a lowering rule": (beside_an_equal_call(as_a_primitive), bf16(1024, 1000), ODD),
    "out of custom_vmap": (lambda x: pr.softmax(sequential_vmap(lambda x: x[1:])(x)), ODD),
    "out of a lowering rule": (lambda x: pr.softmax(as_a_primitive(lambda x: x[1:])(x)), ODD),
    "into custom_vmap": (
        lambda y, x: sequential_vmap(lambda y, x: y.at[1:].set(x))(y, pr.softmax(x)),
        ODD, bf16(1024, 1000),
    ),
    "through two casts": (lambda x: pr.softmax(x[1:].astype("float32").astype(x.dtype)), ODD),
    "through a broadcast": (lambda x: pr.softmax(jnp.broadcast_to(x[1:], (2, 1024, 1000))[1]), ODD),
    "an unrolled carry": (unrolled, bf16(1024, 1000), ODD),
    "beside a head": (
        lambda z, t, x, w, u: (pr.cross_entropy(z, t), pr.cross_entropy(pr.Logits(x, w), u[1:])),
        bf16(64, 512), int32(64), bf16(64, 32), bf16(32, 512), int32(65),
    ),
}  # fmt: skip
# In these, every slice starts on a boundary.
ALIGNED = {
    "whole rows": (lambda x: pr.softmax(x[1:]), bf16(1025, 1024)),
    "odd rows": (lambda x: pr.softmax(x[16:]), bf16(1040, 1000)),
    "shifted logits": (
        lambda z, t: pr.cross_entropy(z[:-1], t[1:]), bf16(1025, 32000), int32(1025),
    ),
    "stacked layers": (
        lambda ws, x: lax.scan(lambda x, w: (pr.gemv(w, x, scales=x), None), x, ws)[0],
        jax.ShapeDtypeStruct((4, 1024, 1024), "int8"), bf16(1024),
    ),
    "steps": (scanned(pr.softmax), bf16(5, 1024, 1000)),
    "no slice": (lambda x: pr.softmax(pr.center(x)), bf16(1023, 1001)),
}  # fmt: skip
_BYTES = {"bf16": 2, "f32": 4, "s32": 4, "s8": 1, "pred": 1}
_INSTRUCTION = r"(%\S+) = (\w+)\[([\d,]*)\]\S* ([\w-]+)\(([^)]*)\)(.*)"


def compiled(fn, *args):
    return offline.compile_for(lambda *xs: fn(*xs), *args)


def slice_offsets(text):
    """In bytes, for the slices that XLA has fused with a kernel. A traced start counts as 1."""
    for computation in text.split("\n\n"):
        name = re.match(r"\s*(%\S+)", computation)
        is_fused = name and re.search(rf"kind=kCustom, calls={re.escape(name[1])}[,\s]", text)
        if not (is_fused and re.search("mosaic_gpu|triton", computation)):
            continue
        found = {line[0]: line[1:] for line in re.findall(_INSTRUCTION, computation)}

        def shape_of(name, found=found):
            return [int(size) for size in found[name][1].split(",")]

        for name, (dtype, _, op, operands, rest) in found.items():
            operands = re.findall(r"%[\w.-]+", operands)
            if op == "slice":
                starts = map(int, re.findall(r"\[(\d+):", rest))
            elif op in ("dynamic-slice", "dynamic-update-slice"):
                window = shape_of(name if op == "dynamic-slice" else operands[1])
                starts = [a != b for a, b in zip(window, shape_of(operands[0]), strict=True)]
            else:
                continue
            whole = shape_of(operands[0])
            yield _BYTES[dtype] * sum(i * math.prod(whole[d + 1 :]) for d, i in enumerate(starts))


def misaligned_slices(program):
    text = program.as_text()
    assert re.search("mosaic_gpu|triton", text), "the program has no kernel"
    return [offset for offset in slice_offsets(text) if offset % 256]


def without_barriers():
    return mock.patch.object(execute, "_on_a_boundary", lambda array, *_: array)


class AlignmentTest(parameterized.TestCase):
    def setUp(self):
        require_toolchain()

    @parameterized.parameters(list(MISALIGNED))
    def test_no_kernel_gets_a_misaligned_slice(self, name):
        self.assertEqual(misaligned_slices(compiled(*MISALIGNED[name])), [])

    @parameterized.parameters(("next tokens", 4), ("odd rows", 2000))
    def test_xla_would_hand_it_one(self, name, offset):
        with without_barriers():
            self.assertEqual(misaligned_slices(compiled(*MISALIGNED[name])), [offset])

    def test_it_holds_if_the_whole_program_cannot_be_found(self):
        with mock.patch.object(modules, "program_being_lowered", return_value=None):
            self.assertEqual(misaligned_slices(compiled(*MISALIGNED["odd rows"])), [])

    def test_a_share_of_custom_partitioning_is_no_whole_program(self):
        softmax = custom_partitioning(lambda x: pr.softmax(x))
        softmax.def_partition(
            lambda mesh, xs, y: (mesh, pr.softmax, y.sharding, (xs[0].sharding,)),
            sharding_rule="a b c -> a b c",
        )
        devices = offline.devices("h100", 2)
        mesh = jax.sharding.Mesh(devices, "d")
        x = bf16(2, *ODD.shape).update(sharding=jax.NamedSharding(mesh, jax.P("d")))
        with jax.default_device(devices[0]), jax.set_mesh(mesh):
            program = offline.compile_lowered(jax.jit(lambda x: softmax(x[:, 1:])).lower(x))
        self.assertEqual(misaligned_slices(program), [])

    @parameterized.parameters((1024, False), (1023, True))
    def test_a_product_that_may_be_merged_behind_an_odd_one_has_a_barrier(self, rows, is_odd):
        def both(a, b, w):
            return a @ w, pr.sum(b @ w, -1)

        lowered = offline.lower_for(both, bf16(rows, 64), bf16(1024, 64), bf16(64, 1000))
        self.assertEqual("optimization_barrier" in lowered.as_text(), is_odd)

    @parameterized.parameters(list(ALIGNED))
    def test_large_aligned_arrays_are_not_copied(self, name):
        ours = compiled(*ALIGNED[name])
        with without_barriers():
            unguarded = compiled(*ALIGNED[name])
        self.assertEqual(misaligned_slices(ours), [])
        temporaries = [x.memory_analysis().temp_size_in_bytes for x in (ours, unguarded)]
        self.assertLess(temporaries[0] - temporaries[1], 2**14)
