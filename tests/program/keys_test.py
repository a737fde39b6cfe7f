"""`jax.random` inside `fuse` draws JAX's own bits."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import random

import pallas_reduce as pr
from pallas_reduce._src.program import keys
from tests.helpers import (
    BACKENDS,
    KERNEL_BACKENDS,
    assert_close,
    assert_same_bits,
    in_turn,
    normal,
    on,
    vjp,
)

KEY = random.key(5)
X = normal(0, 3, 4, 10)


def draws(x, key):
    first, second = random.split(key)
    return (
        random.bits(first, x.shape),
        random.bits(second, x.shape, "uint8"),
        random.bernoulli(random.fold_in(key, 9), 0.3, x.shape),
        random.uniform(key, x.shape),
        random.uniform(key, x.shape, "bfloat16"),
        random.randint(random.key(1), x.shape, -3, 1000),
    )


def bits(x, key):
    return random.bits(key, x.shape)


def dropout(x, key):
    return jnp.where(random.bernoulli(key, 0.5, x.shape), 2 * x, 0)


# Each uses up its key.
USES = {
    "sample": lambda x, key: pr.sample(key, x),
    "an operand": pr.fuse(dropout),
    "closed over": lambda x, key: pr.fuse(lambda x: dropout(x, key))(x),
    "sample inside": pr.fuse(lambda x, key: x * pr.sample(key, x).astype(x.dtype)),
    "split inside": pr.fuse(lambda x, key: dropout(x, random.split(key)[1])),
    "beside Logits": lambda x, key: pr.fuse(lambda z, key: dropout(z, key).sum())(
        pr.Logits(x, X[0].T), key
    ),
}


class KeyReuseTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(jax.debug_key_reuse(True))

    @parameterized.parameters(list(USES))
    def test_a_second_use_is_seen_and_one_use_is_not(self, name):
        def once(x, key):
            return USES[name](x, key).astype("f4").sum()

        def twice(x, key):
            return once(x, key) + random.uniform(key)

        for transform in (lambda f: f, jax.grad):
            jax.jit(transform(once))(X, random.key(0))
            with self.assertRaises(jax.errors.KeyReuseError):
                jax.jit(transform(twice))(X, random.key(0))
        jax.grad(once)(X, random.key(0))
        with self.assertRaises(jax.errors.KeyReuseError):
            twice(X, random.key(0))

    def test_keys_for_each_row(self):
        many = random.split(random.key(0), (3, 4))
        pr.sample(many, X)
        with self.assertRaises(jax.errors.KeyReuseError):
            pr.sample(many, X)

    def test_a_key_that_is_only_folded_or_in_part_unused_stays_fresh(self):
        folded = pr.fuse(lambda x, key, i: dropout(x, random.fold_in(key, i)))

        @jax.jit
        def step(key, pair):
            first = pr.fuse(lambda x: dropout(x, pair[0]))(X)
            return folded(X, key, 0) + folded(X, key, 1) + first + dropout(X, pair[1])

        step(random.key(0), random.split(random.key(1)))


class KeysTest(parameterized.TestCase):
    @parameterized.parameters(*BACKENDS, "triton")
    def test_one_key_draws_what_it_draws_for_the_whole_array(self, backend):
        with on(backend):
            assert_same_bits(pr.fuse(draws, out_dtype=(None,) * 6)(X, KEY), draws(X, KEY))

    @parameterized.parameters(in_turn(backend=BACKENDS, axis=[0, (0, 2), 1, None, (1, 2)]))
    def test_along_any_axes(self, backend, axis):
        with on(backend):
            assert_same_bits(pr.fuse(bits, axis=axis)(X, KEY), bits(X, KEY))

    def test_normal_values_and_64_bits(self):
        noise = lambda x, key: random.normal(key, x.shape)  # noqa: E731
        assert_close(pr.fuse(noise)(X, KEY), noise(X, KEY))
        with jax.enable_x64(True):
            wide = lambda x: random.bits(random.key(-(2**40)), x.shape, "uint64")  # noqa: E731
            assert_same_bits(pr.fuse(wide)(X), wide(X))

    def test_a_scalar_or_a_part_for_each_row(self):
        fused = pr.fuse(
            lambda x, key: (random.bits(key), random.bits(key, (5,)) + 0 * x[:5].astype("u4"))
        )
        assert_same_bits(fused(X, KEY), (random.bits(KEY, (3, 4)), random.bits(KEY, (3, 4, 5))))

    def test_keys_that_vary_draw_what_vmap_draws(self):
        many = random.split(KEY, (3, 4))
        assert_same_bits(pr.fuse(bits)(X, many[..., None]), jax.vmap(jax.vmap(bits))(X, many))
        assert_same_bits(pr.fuse(bits)(X, many[:, :1, None]), jax.vmap(bits)(X, many[:, 0]))
        folded = lambda x, i: bits(x, random.fold_in(KEY, i))  # noqa: E731
        numbers = np.arange(3, dtype="i4")
        assert_same_bits(pr.fuse(folded)(X, numbers[:, None, None]), jax.vmap(folded)(X, numbers))
        shared = jax.vmap(pr.fuse(bits), (0, None))(X, KEY)
        assert_same_bits(shared, jax.vmap(bits, (0, None))(X, KEY))

    def test_raw_and_closed_over_keys(self):
        raw, pair = random.PRNGKey(5), random.split(KEY)
        assert_same_bits(pr.fuse(bits)(X, raw), bits(X, KEY))
        for key in (KEY, raw):
            closing = jax.jit(lambda key: pr.fuse(lambda x: bits(x, key))(X))
            assert_same_bits(closing(key), bits(X, KEY))
        assert_same_bits(pr.fuse(lambda x: bits(x, pair[1]))(X), bits(X, pair[1]))

    @parameterized.parameters(((8, 1), -1), ((2, 1), -1), ((2, 9), -1), ((5, 2), 0), ((5, 3), 0))
    def test_a_raw_key_is_neither_a_row_nor_labels(self, shape, axis):
        x = normal(0, *shape)
        assert_same_bits(pr.fuse(bits, axis=axis)(x, random.PRNGKey(5)), bits(x, KEY))

    @parameterized.parameters(1, 10)
    def test_a_raw_key_for_each_row(self, length):
        x, many = X[0, :, :length], random.split(random.PRNGKey(5), 4)
        for raw in (many, many[:, None]):
            assert_same_bits(pr.fuse(bits)(x, raw), jax.vmap(bits)(x, many))

    def test_two_words_that_are_no_key_are_still_a_row(self):
        words, factors = np.uint32([3, 4]), np.uint32([[1], [2], [3]])
        assert_same_bits(pr.fuse(jnp.multiply)(factors, words), factors * words)

    @parameterized.parameters(KERNEL_BACKENDS)
    def test_finer_gumbel_noise_even_after_a_call_without_it(self, backend):
        def noisy(x, key):
            return random.gumbel(key, x.shape), pr.sample(key, x)

        fused, many = pr.fuse(noisy), random.split(KEY, 3)
        with on(backend):
            for _ in range(2):
                coarse = fused(X, KEY)
                pr.sample(many[:, None], X)
            self.addCleanup(jax.config.update, "jax_high_dynamic_range_gumbel", False)
            jax.config.update("jax_high_dynamic_range_gumbel", True)
            got, each = fused(X, KEY), pr.sample(many[:, None], X)
        noise = random.gumbel(KEY, X.shape, mode="high")
        tokens = (X + noise).argmax(-1)
        self.assertTrue((coarse[1] != tokens).any())
        assert_close(got, (noise, tokens))
        assert_same_bits(each[1], random.categorical(many[1], X[1], mode="high"))

    def test_a_call_inside_another_draws_anew_for_each_row(self):
        fused = pr.fuse(lambda x, key: (pr.fuse(bits)(x, key), pr.sample(key, x, top_k=5)))
        assert_same_bits(fused(X, KEY), (bits(X, KEY), pr.sample(KEY, X, top_k=5)))

    @parameterized.parameters(BACKENDS)
    def test_the_backward_pass_draws_again(self, backend):
        fused = pr.fuse(lambda x, key: pr.layer_norm(dropout(x, key)))
        with on(backend):
            got = vjp(lambda x: fused(x, KEY), X, X)
        assert_close(got, vjp(lambda x: pr.layer_norm(dropout(x, KEY)), X, X), atol=1e-5)
        _, pull = jax.vjp(lambda x: fused(x, KEY), X)
        self.assertEqual([x.size for x in jax.tree.leaves(pull)].count(X.size), 1)

    def test_the_counter_has_64_bits(self):
        rng = np.random.default_rng(0)
        sizes = 70_001, 2**16, 2**31 - 1
        coordinates = [np.append(rng.integers(n, size=99), [0, n - 1]) for n in sizes]
        digits = [(jnp.asarray(c, "uint32"), n) for c, n in zip(coordinates, sizes, strict=True)]
        high, low = (np.asarray(word, "u8") for word in keys._flat_index(digits))
        a, b, c = (x.astype("u8") for x in coordinates)
        np.testing.assert_array_equal(high << 32 | low, (a * sizes[1] + b) * sizes[2] + c)

    def test_what_cannot_be_drawn_alike_is_refused(self):
        with self.assertRaisesRegex(NotImplementedError, "bits: .*generator 'rbg'"):
            pr.fuse(bits)(X, random.key(0, impl="rbg"))
        with (
            jax.threefry_partitionable(False),
            self.assertRaisesRegex(NotImplementedError, "jax_threefry_partitionable"),
        ):
            pr.fuse(bits)(X, KEY)
        with self.assertRaisesRegex(ValueError, r"differ along the row.*keys\[:, None\]"):
            pr.fuse(bits)(X, random.split(KEY, 10))
        with self.assertRaisesRegex(TypeError, "returns a random key"):
            pr.fuse(lambda x, key: key)(X, KEY)
        for inner in (dropout, pr.fuse(dropout)):
            with_rule = jax.custom_jvp(inner)
            with_rule.defjvp(lambda xs, dxs: (xs[0], dxs[0]))
            with self.assertRaisesRegex(NotImplementedError, "Draw them before"):
                pr.fuse(with_rule)(X, KEY)
