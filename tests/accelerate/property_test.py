"""Whole programs drawn at random keep their values and their gradients."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import pallas_reduce as pr
from pallas_reduce._src.accelerate import cost
from tests.accelerate.comparison import AccelerateTestCase, assert_alike, rms, run, with_gradients
from tests.helpers import LONG, normal

# Equal sizes let a wrong axis pass every check of shapes.
SHAPES = [(8, 8, 8), (16, 16, 16), (4, 16, 16), (12, 8, 24), (1, 8, 16), (3, 9, 32)]
AXES = [(2,), (2,), (2,), (1,), (0,), (1, 2), (0, 1), (0, 2)]


class Draw:
    """Each step maps arrays of one shape to another of that shape, with values of about 1."""

    def __init__(self, seed, weights):
        self.rng = np.random.default_rng(seed)
        self.weights = weights

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self):
        return self.weights[tuple(self.one_of(slice(1), slice(1), slice(None)) for _ in range(3))]

    def elementwise(self, x, y):
        return self.one_of(
            lambda: jax.nn.silu(x) + y,
            lambda: jnp.tanh(x) * y,
            lambda: jnp.where(y > 0.1, x, 0.5 * y),
            lambda: x * self.weight() + self.weight(),
            lambda: jax.nn.relu(x + 0.2) - lax.stop_gradient(y) / 2,
            lambda: x + lax.broadcasted_iota(x.dtype, x.shape, self.one_of(0, 1, 2)) / 8,
        )()

    def normalize(self, x, y):
        axes = self.one_of(*AXES)
        return (
            y / 2
            + self.one_of(
                lambda: rms(x, axes),
                lambda: 4 * jax.nn.softmax(x, axes),
                lambda: jax.nn.log_softmax(x, axes) / 2,
                lambda: jax.nn.standardize(x, axes, epsilon=0.1) * self.weight(),
                lambda: pr.rms_norm(x, axis=axes, epsilon=0.1),
            )()
        )

    def statistic(self, x, y):
        """It goes back along any dimensions that have the right sizes."""
        axes = self.one_of(*AXES)
        reduce = self.one_of(jnp.mean, jnp.max, jnp.min, jnp.var, jax.nn.logsumexp)
        found = reduce(x, axes)
        fitting = [a for a in AXES if found.shape == tuple(np.delete(x.shape, a))]
        return jnp.tanh(y - jnp.expand_dims(found, self.one_of(axes, *fitting)))

    def pick(self, x, y):
        axis = self.one_of(1, 2, 2)
        shape = [1 if d == axis else n for d, n in enumerate(x.shape)]
        labels = self.rng.integers(-x.shape[axis], x.shape[axis], shape, "i4")
        return y * jnp.take_along_axis(jax.nn.log_softmax(x, axis), labels, axis) / 4

    def reshaped(self, x, y):
        a, b, c = x.shape
        shape = self.one_of(
            (1, a * b, c), (a, b * 2, c // 2), (a * b, 2, c // 2), (b, a, c), (c, b, a)
        )
        return (
            Draw(self.rng, self.weights.reshape(shape))
            .step(x.reshape(shape), y.reshape(shape))
            .reshape(x.shape)
        )

    def transposed(self, x, y):
        order = self.rng.permutation(3)
        inner = Draw(self.rng, self.weights.transpose(order))
        found = inner.normalize(x.transpose(order), y.transpose(order))
        return found if found.shape == x.shape else found.transpose(np.argsort(order))

    def sliced(self, x, y):
        half = x.shape[2] // 2
        return jnp.concatenate([rms(x[..., half:]), y[..., :half]], -1)

    def product(self, x, y):
        matrix = normal(self.rng, x.shape[2], x.shape[2], dtype=x.dtype) * x.shape[2] ** -0.5
        return y + x @ matrix

    def nested(self, x, y):
        seeds = self.rng.integers(2**31, size=2)
        first, second = (lambda *xs, s=s: Draw(s, self.weights).steps(xs, 2)[-1] for s in seeds)
        return self.one_of(
            lambda: jax.jit(first)(x, y),
            lambda: jax.checkpoint(first)(x, y),
            lambda: lax.cond(x[0, 0, 0] > 0, first, second, x, y),
            lambda: lax.scan(lambda h, _: (first(h, y), None), x, length=2)[0],
        )()

    def step(self, x, y):
        rare = self.pick, self.transposed, self.product, self.nested
        rare += (self.reshaped, self.sliced) if x.shape[2] % 2 == 0 else ()
        common = self.elementwise, self.normalize, self.statistic
        return self.one_of(*common, *common, *rare)(x, y)

    def steps(self, values, count):
        values = list(values)
        for _ in range(count):
            values.append(self.step(values[-1], self.one_of(*values)))
        return values


class PropertyTest(AccelerateTestCase):
    @parameterized.parameters(range(LONG or 8))
    def test_a_drawn_program_keeps_its_values_and_gradients(self, seed):
        def program(x, y, weights):
            draw = Draw(seed, weights)
            values = draw.steps([jax.nn.softmax(x @ jnp.swapaxes(y, 1, 2)) @ y, x, y], 5)
            return values[0], values[-1], draw.one_of(*values)

        is_wide = seed % 4 > 0  # In float64, no fault can hide behind rounding.
        dtype, tolerance = ("float64", 1e-10) if is_wide else ("float32", 1e-4)
        # Half of the programs are judged as if their arrays were large.
        negligible = cost._NEGLIGIBLE_BYTES if seed % 2 else 0
        with jax.enable_x64(is_wide), mock.patch.object(cost, "_NEGLIGIBLE_BYTES", negligible):
            shape = SHAPES[seed // 2 % len(SHAPES)]
            args = [normal([seed, i], *shape, dtype=dtype) for i in range(3)]
            got, kernels = run(with_gradients(pr.accelerate(program)), *args)
            with pr.use_backend("xla"):
                want = jax.jit(with_gradients(program))(*args)
            assert_alike(got, want, tolerance)
            assert_alike(jax.jit(pr.accelerate(program))(*args), want[0], tolerance)
        self.assertGreater(kernels, 0)
