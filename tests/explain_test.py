"""`explain` takes any step, and reports what its executable has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

import pallas_reduce as pr
from tests.helpers import normal

X = normal(0, 16, 64)
M = normal(1, 64, 64)


def norm(x, kind, *, axis=-1, repeats=1):
    for _ in range(repeats):
        x = getattr(pr, kind)(x, axis=axis)
    return x


def attention(x, m):
    scores = jnp.where(jnp.tri(16, 64, dtype=bool), (x @ m).astype("float32") / 8, -1e9)
    return pr.softmax(scores).astype(x.dtype) @ m


def sharding(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:4]), ("d",)), P(*spec))


class ExplainTest(parameterized.TestCase):
    @parameterized.parameters([norm], [jax.jit(norm, static_argnames=("kind", "axis", "repeats"))])
    def test_static_and_keyword_arguments(self, fn):
        records = pr.explain(fn, X, "softmax", axis=0, repeats=2, target="h100")
        self.assertEqual([(r.name, r.schedule) for r in records], [("softmax", "column")] * 2)
        (record,) = pr.explain(functools.partial(fn, kind="center"), x=X)
        self.assertEqual(record.name, "center")

    def test_a_number_is_an_array_where_it_can_be(self):
        step = jax.grad(lambda scale: (pr.softmax(X * scale) * X).sum())
        self.assertEqual([r.name for r in pr.explain(step, 2.0)], ["softmax", "softmax_bwd"])

    def test_it_agrees_with_the_executable(self):
        def loss(x, m):
            pr.center(x)  # Dead code.
            h = pr.softmax(pr.softmax(x) @ m)
            return pr.accelerate(lambda h: jax.nn.log_softmax(h @ m))(h)[0, 0]

        step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        text = step.lower(X, M).compile().as_text()
        self.assertEqual([r.backend for r in pr.explain(step, X, M)], ["llvm"] * 6)
        self.assertEqual(text.count('custom_call_target="pallas_reduce_'), 6)

    @parameterized.parameters("in_shardings", "out_shardings", "an argument", "a constraint")
    def test_on_an_auto_mesh_it_shows_the_whole_call_and_no_plan(self, source):
        rows = sharding("d")
        fn, x = pr.softmax, X
        if source == "an argument":
            x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=rows)
        elif source == "a constraint":
            fn = jax.jit(lambda x: pr.softmax(jax.lax.with_sharding_constraint(x, rows)))
        else:
            fn = jax.jit(pr.softmax, **{source: rows})
        (record,) = pr.explain(fn, x)
        self.assertEqual((record.backend, record.shape, record.plan), ("llvm", X.shape, None))
        self.assertIn("XLA chooses the shares", record.reason)

    def test_a_cluster_has_its_scope_or_else_its_line(self):
        def fn(x):
            with jax.named_scope("block/{norm}"):
                h = jax.nn.softmax(x * 2)
            return jax.nn.softmax(h @ M)

        first, second = pr.explain(pr.accelerate(fn), X)
        self.assertEqual(first.name, "block/{norm}")
        self.assertIn(f"explain_test.py:{fn.__code__.co_firstlineno + 3}", second.name)

    def test_it_names_accelerate_where_an_array_is_written_only_for_a_call(self):
        args = X.astype(jnp.bfloat16), M.astype(jnp.bfloat16)
        found = pr.explain(attention, *args)
        self.assertRegex(found[0].advice, "operand.*masked, and a result.*cast; pr.accelerate")
        self.assertIn(found[0].advice, repr(found))
        self.assertEqual(found.left_alone, ())
        self.assertEqual([r.advice for r in pr.explain(pr.accelerate(attention), *args)], [None])

    def test_it_has_no_advice_where_the_array_is_needed_anyway(self):
        def fn(x):
            scaled = x * 2
            return scaled, pr.softmax(scaled) @ M

        self.assertIsNone(pr.explain(fn, X)[0].advice)
