"""Slices, joins, stacks and picks inside `fuse` give what they give in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import pallas_reduce as pr
from tests.accelerate.comparison import assert_alike, with_gradients
from tests.helpers import (
    BACKENDS,
    KERNEL_BACKENDS,
    assert_close,
    assert_same_bits,
    default_promotion,
    in_turn,
    normal,
    on,
    run_as_ptx,
)


def rotary(x, w, cos):
    a, b = jnp.split(pr.rms_norm(x, w), 2)
    return jnp.concatenate([a * cos - b, b * cos + a])


def partial_rotary(x, w, cos):
    half = x.size // 2
    turned = jnp.concatenate([-x[half // 2 : half], x[: half // 2]])
    return jnp.concatenate([x[:half] * cos + turned, x[half:]]) * w


@jax.custom_jvp
def doubled(x):
    return 2 * x


doubled.defjvp(lambda xs, dxs: (doubled(*xs), jnp.roll(dxs[0], dxs[0].size // 4)))

FUNCTIONS = {
    "rotary": rotary,
    "partial rotary": partial_rotary,
    "swiglu": lambda x, w, cos: jax.nn.silu(x[: cos.size]) * x[cos.size :],
    "folds of parts": lambda x, w, cos: (
        pr.softmax(jnp.roll(x, cos.size)) * pr.layer_norm(x, w).max()
        + x.argmax()
        + pr.var(x[cos.size :] * cos)
    ),
    "thirds": lambda x, w, cos: ([p * p.sum() for p in jnp.split(x * w, 3)[::2]]),
    "longer results": lambda x, w, cos: (jnp.tile(x, 2), jnp.pad(cos, (cos.size, 0)) * w),
    "stacks": lambda x, w, cos: (
        jax.nn.softmax(jnp.stack([x.mean(), x @ w, x[-1], cos[3]])) * jnp.arange(4)
    ),
    "picks": lambda x, w, cos: (x[w.argmax()] * x[:3], jnp.take(w, jnp.array([x.argmin(), 2]))),
    "a rule that cuts finer": lambda x, w, cos: doubled(x * w)[: cos.size] * cos,
}


def plain(fn):
    def of_rows(*args):
        with pr.use_backend("xla"):
            return jax.vmap(fn, (0, None, 0))(*args)

    return of_rows


def operands(length, rows=3):
    return normal(0, rows, length), normal(1, length), normal(2, rows, length // 2)


class PartsTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(default_promotion())

    def check(self, backend, fused, reference, *args):
        with on(backend):
            got = jax.jit(with_gradients(fused))(*args)
        assert_alike(got, jax.jit(with_gradients(reference))(*args))

    @parameterized.parameters(
        *({"backend": "llvm", "name": name} for name in FUNCTIONS),
        *in_turn(backend=["ptx", "xla"], name=list(FUNCTIONS)),
        {"backend": "triton", "name": "rotary"},
    )
    def test_values_and_gradients(self, backend, name):
        self.check(backend, pr.fuse(FUNCTIONS[name]), plain(FUNCTIONS[name]), *operands(72))

    @parameterized.parameters(("llvm", 2), ("ptx", 2), ("ptx", 2062), ("llvm", 270_000))
    def test_parts_of_one_value_of_an_odd_length_and_split(self, backend, length):
        self.check(backend, pr.fuse(rotary), plain(rotary), *operands(length))

    @parameterized.parameters(KERNEL_BACKENDS)
    def test_along_columns(self, backend):
        def row(*args):
            return rotary(*args), FUNCTIONS["stacks"](*args)

        def along_columns(x, w, cos):
            return tuple(y.T for y in pr.fuse(row, axis=0)(x.T, w[:, None], cos.T))

        self.check(backend, along_columns, plain(row), *operands(24, rows=8))

    def test_forward_mode_second_order_and_vmap(self):
        x, w, cos = operands(12)

        def derivatives(fn):
            curved = jax.hessian(lambda w: jnp.sin(fn(x, w, cos)).sum())(w)
            mapped = jax.vmap(fn, (1, None, None))(jnp.stack([x, -x], 1), w, cos)
            return jax.jvp(fn, (x, w, cos), (x, w, cos)), curved, mapped

        assert_alike(
            jax.jit(derivatives, static_argnums=0)(pr.fuse(rotary)), derivatives(plain(rotary))
        )

    def test_a_kernel_reads_and_writes_the_parts_in_place(self):
        x, w, cos = operands(128, rows=16)
        _, (run,) = run_as_ptx(pr.fuse(rotary), x, w, cos)
        self.assertEqual([y.data.size for y in run.buffers if y.role == "output"], [x.nbytes])
        self.assertNotRegex(
            jax.jit(pr.fuse(rotary)).lower(x, w, cos).as_text(), "slice|concatenate"
        )

    def test_equal_parts_of_different_results_stay_apart(self):
        x = normal(0, 2, 4)
        fused = pr.fuse(lambda x: (jnp.tile(x[:2], 2), x, x[:2]))
        assert_same_bits(fused(x), (np.tile(x[:, :2], 2), x, x[:, :2]))

    @parameterized.parameters(BACKENDS)
    def test_an_index_wraps_and_clamps_as_in_jax(self, backend):
        x, at = normal(0, 6, 10), np.int32([[0], [9], [-1], [-11], [10], [4]])
        x[5, 3] = np.nan

        def row(x, i):
            return x[i], jnp.take(x, i), (x > 0)[i], x.at[i].get(mode="fill", fill_value=7)

        with on(backend):
            assert_close(pr.fuse(row)(x, at), jax.vmap(row)(x, at[:, 0]), atol=0)

    def test_closed_over_parts_and_stacks_get_gradients(self):
        def row(x, cos, weights):
            return jnp.tile(cos, 2) * x, lax.top_k(x, 3)[0] @ weights

        def closing(mapper):
            return lambda x, cos, weights: mapper(lambda x: row(x, cos, weights))(x)

        args = normal(0, 3, 20), normal(1, 10), normal(2, 3)
        self.check("llvm", closing(pr.fuse), closing(jax.vmap), *args)

    def test_a_stack_lies_along_the_last_of_several_axes(self):
        x = normal(0, 2, 3, 4)
        ends = lambda x: jnp.stack([x.min(), x.max()])  # noqa: E731
        want = np.stack([x.min((0, 2)), x.max((0, 2))], -1)
        assert_same_bits(pr.fuse(ends, axis=(0, 2))(x), want)
        assert_same_bits(pr.fuse(ends, axis=(0, 2), keepdims=True)(x), want[None])

    def test_symbolic_batches_and_lengths_export(self):
        rows, length = jax.export.symbolic_shape("b, n", constraints=["n >= 3"])
        x = normal(0, 2, 8)
        for fn, shape in (
            (pr.fuse(lambda x: jnp.roll(x, 4)), jax.export.symbolic_shape("b, 8")),
            (lambda x: pr.top_k(pr.mask_logits(x, top_p=0.5), 2), (rows, length)),
            (lambda x: pr.sample(jax.random.key(0), x), (rows, length)),
        ):
            exported = jax.export.export(jax.jit(fn))(jax.ShapeDtypeStruct(shape, x.dtype))
            assert_same_bits(exported.call(x), fn(x))
