"""Flax, Equinox and optax as they come, under `accelerate` and `explain`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from flax import linen, nnx

import pallas_reduce as pr
from tests.accelerate.comparison import LABELS, AccelerateTestCase, X, assert_alike


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.batch_norm = nnx.BatchNorm(16, rngs=rngs)
        self.linear = nnx.Linear(16, 16, rngs=rngs)
        self.norm = nnx.LayerNorm(16, rngs=rngs)

    def __call__(self, x, mode="train"):
        h = self.drop(self.batch_norm(x), deterministic=mode != "train")
        return self.norm(self.linear(h))


def loss(model, x):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), LABELS % 16).mean()


def state_of(model):
    leaves = jax.tree.leaves(nnx.state(model))
    is_key = [jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves]
    return [x for x, skipped in zip(leaves, is_key, strict=True) if not skipped]


@functools.cache
def training_step(wrap):
    return nnx.jit(nnx.value_and_grad(wrap(loss)))


def as_it_is(fn):
    return fn


WAYS_TO_CALL = {
    "the module": lambda wrap, model: wrap(model)(X),
    "a bound method": lambda wrap, model: wrap(model.__call__)(X, mode="train"),
    "a training step": lambda wrap, model: training_step(wrap)(model, X),
}


class ModulesTest(AccelerateTestCase):
    @parameterized.parameters(*WAYS_TO_CALL)
    def test_an_nnx_module_changes_its_state_as_it_did(self, way):
        ours, plain = Model(), Model()
        for _ in range(2):
            got = WAYS_TO_CALL[way](pr.accelerate, ours)
            assert_alike(got, WAYS_TO_CALL[way](as_it_is, plain), 1e-4)
        assert_alike(state_of(ours), state_of(plain))
        self.assertEqual(ours.drop.rngs.count[...], 2)

    def test_a_closed_over_module_that_changes_runs_as_it_is(self):
        ours, plain = Model(), Model()
        with self.assertWarnsRegex(UserWarning, "runs as it is written"):
            assert_alike(pr.accelerate(lambda x: ours(x))(X), plain(X))
        assert_alike(state_of(ours), state_of(plain))

    def test_explain_leaves_a_module_as_it_is(self):
        model = Model()
        before = state_of(model)
        self.assertLen(pr.explain(pr.accelerate(model), X, mode="train"), 2)
        names = [r.name for r in pr.explain(nnx.grad(pr.accelerate(loss)), model, X)]
        self.assertEqual([name.endswith("_bwd") for name in names], [False, False, True, True])
        for a, b in zip(state_of(model), before, strict=True):
            np.testing.assert_array_equal(a, b)

    def test_an_equinox_module(self):
        model = eqx.nn.Sequential([eqx.nn.LayerNorm(16), eqx.nn.Lambda(jax.nn.gelu)])

        def total(model, x):
            return (jax.vmap(model)(x) * X[1]).sum()

        ours, plain = (eqx.filter_grad(f) for f in (pr.accelerate(total), total))
        self.assertEqual([r.backend for r in pr.explain(ours, model, X[0])], ["llvm"] * 2)
        assert_alike(eqx.filter_jit(ours)(model, X[0]), plain(model, X[0]))

    def test_a_linen_module_names_its_clusters_and_returns_its_statistics(self):
        class Block(linen.Module):
            @linen.compact
            def __call__(self, x):
                h = linen.Dense(16)(linen.BatchNorm(use_running_average=False, name="first")(x))
                return linen.GroupNorm(2, name="second")(jnp.tanh(h))

        variables = Block().init(jax.random.key(0), X)
        apply = pr.accelerate(Block().apply)
        records = pr.explain(apply, variables, X, mutable=["batch_stats"])
        self.assertEqual([r.name for r in records], ["Block/first", "Block/second"])
        want = Block().apply(variables, X, mutable=["batch_stats"])
        assert_alike(apply(variables, X, mutable=["batch_stats"]), want)
