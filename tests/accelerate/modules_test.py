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
from tests.accelerate.comparison import LABELS, AccelerateTestCase, X, assert_alike, rms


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
    "a closure": lambda wrap, model: wrap(lambda x: model(x))(X),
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

    def test_a_module_that_is_passed_and_closed_over_has_one_state(self):
        def twice(wrap):
            norm = nnx.BatchNorm(16, momentum=0.5, rngs=nnx.Rngs(0))
            y = wrap(lambda given, x: given(x) + norm(x + 1, use_running_average=True))(norm, X)
            return y, norm.mean[...]

        assert_alike(twice(pr.accelerate), twice(as_it_is))

    def test_state_in_refs_is_updated(self):
        def mean_after(wrap):
            norm = nnx.with_vars(nnx.BatchNorm(16, rngs=nnx.Rngs(0)), ref=True)
            wrap(norm)(X)
            return norm.mean[...]

        assert_alike(mean_after(pr.accelerate), 0.01 * jnp.mean(X, (0, 1)))

    def test_modules_keep_their_identity_and_their_dicts_order(self):
        rngs = nnx.Rngs(0)
        layers = {"norm": nnx.LayerNorm(16, rngs=rngs), "dense": nnx.Linear(16, 16, rngs=rngs)}

        def forward(layers, x):
            for layer in layers.values():
                x = layer(x)
            return x, layers["norm"]

        y, returned = pr.accelerate(forward)(layers, X)
        assert_alike(y, forward(layers, X)[0])
        self.assertIs(returned, layers["norm"])

    def test_a_module_may_be_made_or_given_new_variables(self):
        def make(old):
            old.seen = nnx.Intermediate(rms(X))
            new = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            new.tied = new.kernel
            return new

        old = nnx.Module()
        new = pr.accelerate(make)(old)
        assert_alike(old.seen[...], rms(X))
        self.assertIs(new.tied, new.kernel)
        new.kernel[...] = jnp.ones((2, 2))  # NNX refuses this if another trace still owns it.
        np.testing.assert_array_equal(new(jnp.ones(2)), [2, 2])

    def test_a_module_is_the_carry_of_a_scan(self):
        def scanned(wrap):
            norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
            step = wrap(lambda norm, x: (norm, norm(x)))
            return nnx.scan(step)(norm, X)[1], norm.mean[...]

        assert_alike(scanned(pr.accelerate), scanned(as_it_is))

    def test_a_shared_batch_norm_is_not_mapped(self):
        def ensemble(wrap):
            norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
            member = wrap(lambda norm, scale: norm(X) * scale)
            return nnx.vmap(member, in_axes=(None, 0))(norm, X[0]), norm.var[...]

        assert_alike(ensemble(pr.accelerate), ensemble(as_it_is))

    def test_a_failed_call_leaves_a_module_as_it_was(self):
        model = Model()
        before = state_of(model)
        with self.assertRaisesRegex(TypeError, "^accelerate.*cannot be traced"):
            pr.accelerate(lambda model: model(X) if model(X).sum() > 0 else X)(model)
        assert_alike(state_of(model), before, 0)
        assert_alike(model(X), Model()(X), 0)

    def test_an_accelerated_equinox_module_has_its_parameters_as_leaves(self):
        model = eqx.nn.LayerNorm(16)
        ours = pr.accelerate(model)
        self.assertEqual(jax.tree.structure(ours), jax.tree.structure(pr.accelerate(model)))
        step = eqx.filter_jit(eqx.filter_grad(lambda f: (jax.vmap(f)(X[0]) * X[1]).sum()))
        self.assertEqual([r.backend for r in pr.explain(step, ours)], ["llvm"] * 2)
        assert_alike(jax.tree.leaves(step(ours)), jax.tree.leaves(step(model)))

    def test_an_accelerated_nnx_module_trains_inside_another(self):
        def gradients(wrap):
            outer = nnx.Module()
            outer.norm = wrap(nnx.LayerNorm(16, rngs=nnx.Rngs(0)))
            return jax.tree.leaves(nnx.grad(lambda outer: (outer.norm(X) * X).sum())(outer))

        self.assertLen(gradients(as_it_is), 2)
        assert_alike(gradients(pr.accelerate), gradients(as_it_is))

    def test_a_module_out_of_reach_is_refused_and_unchanged(self):
        class Registry:
            norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))

        with self.assertRaisesRegex(TypeError, "^accelerate.*Pass NNX modules as arguments"):
            pr.accelerate(lambda x: Registry.norm(x))(X)
        np.testing.assert_array_equal(Registry.norm.mean[...], np.zeros(16))

    def test_inside_a_linen_module_the_error_says_where_the_line_belongs(self):
        class Block(linen.Module):
            @linen.compact
            @pr.accelerate
            def __call__(self, x):
                return linen.LayerNorm()(x)

        with self.assertRaisesRegex(TypeError, r"^accelerate\(__call__\).*Linen module's apply"):
            Block().init(jax.random.key(0), X)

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
