"""Entropy and the divergences at their edges. `accuracy_test.py` has the usual inputs."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from tests.head.chunking import entropy, kl, with_gradients
from tests.helpers import BACKENDS, assert_close, in_float64, in_turn, normal, on

S, T = 2 * normal(0, 3, 40), 2 * normal(1, 3, 40)


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            found.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def cross_entropy(logits, **options):
    return pr.cross_entropy(logits, np.int32([0, 1, 2]), **options)


def js(logits, target, beta=0.5):
    mixture = jnp.log(beta * jax.nn.softmax(target) + (1 - beta) * jax.nn.softmax(logits))
    return beta * kl(mixture, target) + (1 - beta) * kl(mixture, logits)


LOSSES = {
    "entropy": (lambda s, _, **options: pr.entropy(s, **options), lambda s, _: entropy(s)),
    "kl": (pr.kl_divergence, kl),
    "js": (pr.js_divergence, js),
}
WAYS = {"-inf": -np.inf, "the least float": np.finfo("f4").min, "-1e9": -1e9, "where": np.nan}


def relative_entropy(p, q):
    with np.errstate(all="ignore"):
        return np.where(p == 0, 0, p * np.log(p / q)).sum(-1)


def padded(x, value):
    return np.pad(x, [(0, 0), (9, 15)], constant_values=value)


class DivergenceTest(parameterized.TestCase):
    @parameterized.parameters(in_turn(way=WAYS, backend=BACKENDS))
    def test_masked_classes_change_no_value_and_no_gradient(self, way, backend):
        mask = padded(np.ones((1, 40), bool), False)[0] if way == "where" else None
        args = padded(S, WAYS[way]), padded(T, WAYS[way]), np.float32([0.5, 1, 3])
        for ours, plain in LOSSES.values():
            step = with_gradients(lambda s, t, c, f=ours: f(s, t, temperature=c, where=mask))
            with on(backend):
                got = jax.device_get(jax.jit(step)(*args))
            exact = with_gradients(lambda s, t, c, f=plain: f(s / c[:, None], t / c[:, None]))
            value, (ds, dt, dc) = in_float64(exact, S, T, args[2])
            assert_close(got, (value, (padded(ds, 0), padded(dt, 0), dc)), atol=1e-5)

    @parameterized.parameters(BACKENDS)
    def test_a_class_that_only_one_side_masks(self, backend):
        s, t = S.copy(), T.copy()
        s[0, 3] = t[1, 5] = -np.inf
        q, p = in_float64(jax.nn.softmax, s), in_float64(jax.nn.softmax, t)
        m = (p + q) / 2
        with on(backend):
            value, pull = jax.vjp(lambda s: pr.kl_divergence(s, t), s)
            assert_close(value, relative_entropy(p, q))
            assert_close(pull(np.ones(3, "f4"))[0], q - p)
            value, gradients = jax.jit(with_gradients(pr.js_divergence))(s, t)
        assert_close(value, (relative_entropy(p, m) + relative_entropy(q, m)) / 2)
        finite = np.maximum(s, -300), np.maximum(t, -300)
        assert_close(gradients, in_float64(with_gradients(js), *finite)[1])

    @parameterized.parameters(list(LOSSES))
    def test_a_row_with_no_class_gives_zero_and_a_broken_row_gives_nan(self, name):
        s = np.float32([[1, 2], [1, np.nan], [1, np.inf], [-np.inf, -np.inf]])
        mask = np.array([[False], [True], [True], [True]])
        loss = functools.partial(LOSSES[name][0], where=mask)
        value, gradients = with_gradients(loss)(s, np.zeros((4, 2), "f4"))
        assert_close(value, np.array([0, np.nan, np.nan, np.nan]))
        assert_close([g[0] for g in gradients], np.zeros((2, 2)))

    @parameterized.parameters(list(LOSSES))
    def test_a_huge_common_offset_costs_no_accuracy(self, name):
        ours, plain = LOSSES[name]
        s, t = S.round() + 2**20, T.round() - 2**22
        got = with_gradients(functools.partial(ours, temperature=0.7))(s, t)
        assert_close(got, in_float64(with_gradients(lambda s, t: plain(s / 0.7, t / 0.7)), s, t))

    def test_equal_logits_have_no_divergence(self):
        np.testing.assert_array_equal(pr.kl_divergence(S, S), 0)
        assert_close(pr.js_divergence(S, S), np.zeros(3))

    def test_beta_weighs_the_target_and_has_a_gradient(self):
        beta = np.float32([0.1, 0.5, 0.99])
        got = with_gradients(lambda s, t, b: pr.js_divergence(s, t, beta=b))(S, T, beta)
        plain = with_gradients(lambda s, t, b: jax.vmap(js)(s, t, b))
        assert_close(got, in_float64(plain, S, T, beta), atol=1e-5)

    @parameterized.parameters(float, np.asarray)
    def test_the_ends_of_beta_give_kl(self, kind):
        for end, plain in ((0.0, kl), (1.0, lambda s, t: kl(t, s))):
            got = with_gradients(functools.partial(pr.js_divergence, beta=kind(end)))(S, T)
            assert_close(got, in_float64(with_gradients(plain), S, T), atol=1e-5)

    def test_an_infinite_kl_stays_in_the_row_whose_beta_asks_for_it(self):
        s, t = padded(S[:, :16], -np.inf), T
        step = lambda beta: with_gradients(functools.partial(pr.js_divergence, beta=beta))  # noqa: E731
        got, want = step(np.float32([0, 0.5, 0.5]))(s, t), step(0.5)(s, t)
        self.assertEqual(got[0][0], np.inf)
        assert_close(*jax.tree.map(lambda y: y[1:], (got, want)))

    @parameterized.parameters(
        (pr.entropy, "temperature"),
        (lambda s, **o: pr.kl_divergence(s, T, **o), "temperature"),
        (lambda s, **o: pr.js_divergence(s, T, **o), "beta"),
        (cross_entropy, "label_smoothing"),
        (cross_entropy, "z_loss"),
        (cross_entropy, "softcap"),
    )
    def test_a_new_python_number_compiles_nothing_outside_jit(self, loss, option):
        def both(value):
            y, pull = jax.vjp(lambda s: loss(s, **{option: value}), S)
            return loss(S, **{option: value}), *pull(y)

        both(0.3)
        with compilations() as compiled:
            got = both(0.7)
        self.assertEmpty(compiled)
        with compilations() as compiled:
            assert_close(got, jax.jit(lambda: both(0.7))(), atol=1e-5)
        self.assertLen(compiled, 1)

    def test_inside_jit_a_python_number_is_no_operand(self):
        (record,) = pr.explain(lambda s: pr.entropy(s, temperature=0.7), S)
        self.assertLen(record.plan.problem.graph.inputs, 1)

    def test_an_array_of_options_out_of_range_gives_nan(self):
        for option in ("temperature", "beta"):
            got = pr.js_divergence(S, T, **{option: np.float32([-1, 0.5, np.inf])})
            np.testing.assert_array_equal(np.isnan(got), [True, False, True])

    @parameterized.parameters(list(LOSSES))
    def test_second_derivatives_along_another_axis_with_a_shared_target(self, name):
        ours, plain = LOSSES[name]
        second = lambda f: with_gradients(lambda s, t: with_gradients(f)(s, t)[1])  # noqa: E731
        got = jax.jit(second(lambda s, t: ours(s.T, t.T, axis=0)))(S, T[:1])
        assert_close(got, in_float64(second(plain), S, T[:1]), atol=1e-5)

    def test_dtypes_may_differ(self):
        target = T.astype(jnp.bfloat16)
        value, gradients = with_gradients(pr.kl_divergence)(S, target)
        self.assertEqual([y.dtype for y in (value, *gradients)], ["float32", "float32", "bfloat16"])
        assert_close(value, in_float64(kl, S, target))
        assert_close(pr.entropy(np.zeros(4, "i4")), np.log(4))
