"""The layers stand in for Flax's and Equinox's: same parameters, dtypes, values and gradients."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from flax import linen, nnx

import pallas_reduce as pr
import pallas_reduce.equinox
import pallas_reduce.flax
from tests.helpers import assert_close, assert_same_bits, default_promotion, normal

X = normal(0, 2, 3, 4, 8)
MASK = normal(1, *X.shape) > -1
BF16 = jnp.bfloat16
FLAX_CASES = [
    ("LayerNorm", {}, X, None),
    ("LayerNorm", {}, X.astype(BF16), MASK),
    ("LayerNorm", dict(dtype=BF16, use_bias=False, epsilon=0.1), X, None),
    ("LayerNorm", dict(reduction_axes=(1, 2), use_scale=False), X, None),
    ("LayerNorm", dict(use_scale=False, use_bias=False), (3 * X).astype("i4"), None),
    ("RMSNorm", dict(param_dtype=BF16), X.astype(BF16), None),
    ("RMSNorm", dict(reduction_axes=[-2, -1]), X, MASK),
    ("GroupNorm", dict(num_groups=2), X, MASK),
    ("GroupNorm", dict(num_groups=None, group_size=2), X.astype(BF16), None),
]
# Of Flax's own layers, only Linen's take these.
OTHER_MASKS = [
    ("LayerNorm", {}, X, MASK.astype("i4")),
    ("RMSNorm", {}, X, MASK.astype("u1")),
    ("GroupNorm", dict(num_groups=2), X, MASK.astype("f4")),
]


def shaken(tree):
    """Parameters that are neither all ones nor all zeros."""
    return jax.tree.map(lambda p: p + normal(p.size, *p.shape).astype(p.dtype) / 4, tree)


class LayerTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(default_promotion())  # The original layers need it.

    def assert_alike(self, ours, theirs, parameters, x):
        """Both map (parameters, x) to an array, and ours does so with one call."""

        def with_gradients(fn):
            y, pull = jax.vjp(fn, parameters, x)
            return [
                a for a in jax.tree.leaves((y, pull(jnp.cos(y)))) if a.dtype != jax.dtypes.float0
            ]

        self.assertLen(pr.explain(ours, parameters, x), 1)
        got, want = (jax.jit(lambda fn=fn: with_gradients(fn))() for fn in (ours, theirs))
        self.assertEqual([a.dtype for a in got], [a.dtype for a in want])
        unit = 2**-5 if BF16 in (got[0].dtype, x.dtype) else 2e-5
        for a, b in zip(got, want, strict=True):
            assert_close(a, b, atol=unit * max(np.abs(np.float32(b)).max(), 1))

    @parameterized.parameters(FLAX_CASES + OTHER_MASKS)
    def test_linen(self, name, options, x, mask):
        ours, theirs = (getattr(m, name)(**options) for m in (pr.flax.linen, linen))
        parameters = theirs.init(jax.random.key(0), x)
        jax.tree.map(np.testing.assert_array_equal, ours.init(jax.random.key(0), x), parameters)
        calls = [lambda p, x, m=m: m.apply(p, x, mask=mask) for m in (ours, theirs)]
        self.assert_alike(*calls, shaken(parameters), jnp.asarray(x))

    @parameterized.parameters(FLAX_CASES)
    def test_nnx(self, name, options, x, mask):
        ours, theirs = (
            nnx.split(getattr(m, name)(8, **options, rngs=nnx.Rngs(0))) for m in (pr.flax, nnx)
        )
        calls = [lambda p, x, g=graph: nnx.merge(g, p)(x, mask=mask) for graph, _ in (ours, theirs)]
        self.assert_alike(*calls, shaken(theirs[1]), jnp.asarray(x))

    def test_parameters_serve_as_operands(self):
        x, w = X[0, 0], X[1, 1, 1]
        for call in (
            lambda p: pr.layer_norm(p(x), p(w), p(w), epsilon=p(np.float32(0.1))),
            lambda p: pr.gemv(p(x), p(w), bias=p(w[:4]), scales=p(w[:4])),
            lambda p: pr.linear_cross_entropy(p(x), p(x.T), np.arange(4)),
            lambda p: pr.sum(p(x), initial=p(w[0])),
            lambda p: pr.fuse(lambda x, w: x * w)(x, w=p(w)),
        ):
            assert_same_bits(call(lambda a: nnx.Param(jnp.asarray(a))), call(jnp.asarray))

    def test_linen_names_its_parameters_as_the_original_does(self):
        def tree(norms):
            class Model(linen.Module):
                @linen.compact
                def __call__(self, x):
                    return norms.RMSNorm()(norms.LayerNorm()(x))

            return jax.tree.structure(Model().init(jax.random.key(0), X))

        self.assertEqual(tree(pr.flax.linen), tree(linen))

    def test_axis_name_keeps_flaxs_meaning(self):
        def run(module):
            layer = module.LayerNorm(axis_name="i", use_bias=False, use_scale=False)
            return jax.vmap(lambda x: layer.apply({}, x), axis_name="i")(X)

        assert_close(run(pr.flax.linen), run(linen))

    @parameterized.product(
        name=["LayerNorm", "RMSNorm"], shape=[8, (4, 8)], dtype=["float32", BF16]
    )
    def test_equinox(self, name, shape, dtype):
        theirs, saved = shaken(getattr(eqx.nn, name)(shape)), io.BytesIO()
        eqx.tree_serialise_leaves(saved, theirs)
        saved.seek(0)
        ours = eqx.tree_deserialise_leaves(saved, getattr(pr.equinox, name)(shape))
        x = jnp.asarray(X, dtype).reshape(-1, *theirs.shape)
        calls = [
            lambda p, x, m=m: jax.vmap(jax.tree.structure(m).unflatten(p))(x)
            for m in (ours, theirs)
        ]
        self.assert_alike(*calls, jax.tree.leaves(ours), x)
        self.assertEqual(ours(x[0], "state")[1], "state")
        with self.assertRaisesRegex(ValueError, "jax.vmap"):
            ours(x)

    def test_swapping_an_nnx_model(self):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(8, 8, rngs=rngs),
            nnx.LayerNorm(8, rngs=rngs),
            nnx.GroupNorm(8, 2, rngs=rngs),
            nnx.RMSNorm(8, rngs=rngs),
        )
        nnx.update(model, shaken(nnx.state(model)))
        swapped = pr.flax.swap_norms(model)
        self.assertEqual([len(pr.explain(m, X)) for m in (model, swapped)], [0, 3])
        assert_close(nnx.jit(lambda m: m(X))(swapped), model(X), atol=1e-5)

    def test_swapping_an_equinox_model(self):
        layers = [
            eqx.nn.Linear(8, 8, key=jax.random.key(0)),
            eqx.nn.LayerNorm(8),
            eqx.nn.RMSNorm(8),
        ]
        model, x = shaken(eqx.nn.Sequential(layers)), X[0, 0, 0]
        swapped = pr.equinox.swap_norms(model)
        self.assertEqual([len(pr.explain(m, x)) for m in (model, swapped)], [0, 2])
        assert_close(eqx.filter_jit(swapped)(x), model(x))
