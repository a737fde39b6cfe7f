"""The operations that replace a function of jax.numpy or jax.nn agree with it."""

import inspect
import itertools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from tests.helpers import LONG, default_promotion

REDUCERS = "sum prod max min all any mean var std argmax argmin".split()
NEURAL = "softmax log_softmax logsumexp standardize".split()
DTYPES = "bool int8 uint8 int32 uint32 int64 float16 bfloat16 float32 float64 complex64".split()
ERRORS = (TypeError, ValueError, IndexError, NotImplementedError)
SHAPE = (3, 2, 4)
_rng = np.random.default_rng(0)
MASK = _rng.random(SHAPE) < 0.8
OPTIONS = {
    "axis": [None, 0, -1, (0, 2), (), [1, 0], 3, (1, 1), np.int32(1)],
    "dtype": [None, None, "float32", "int32", "float16"],
    "keepdims": [False, True],
    "initial": [None, 2, np.float32(1.0)],
    "where": [None, None, MASK, MASK[0, 0], True],
    "ddof": [0, 1, 5],
    "correction": [None, None, 1.5],
    "promote_integers": [True, False],
    "b": [None, 2.0, np.float32([1, 0, -2, 3])],
    "return_sign": [False, True],
    "mean": [None, None, np.float32(0.5)],
    "variance": [None, np.float32(2.0)],
    "epsilon": [1e-5, 0.5],
    "out": [None] * 20 + [np.zeros(3)],
}


def namesake(name):
    return getattr(jnp if name in REDUCERS else jax.nn, name)


def outcome(fn, x, options, run):
    try:
        with warnings.catch_warnings(action="ignore"):
            call = jax.jit(lambda x: fn(x, **options))
            return jax.tree.leaves(call(x) if run else call.eval_shape(x))
    except ERRORS as error:
        return {kind for kind in ERRORS if isinstance(error, kind)}


def draw(name, rng):
    dtypes = DTYPES[6:10] if name in NEURAL else DTYPES[:10] if "arg" in name else DTYPES
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 4, SHAPE)
    x = values.astype(jnp.dtype(rng.choice(dtypes)))
    names = [p for p in inspect.signature(getattr(pr, name)).parameters if p in OPTIONS]
    options = {p: rng.choice(OPTIONS[p]) for p in names if rng.random() < 0.6}
    if name in NEURAL and isinstance(options.get("axis"), list):
        options["axis"] = tuple(options["axis"])
    if name == "standardize":
        options["algorithm"] = "stable"
        if options.get("mean") and options.get("variance"):
            options.pop("axis", None)  # JAX then never looks at it, even if it is wrong.
    return x, options


class NamesakeTest(parameterized.TestCase):
    @parameterized.parameters(REDUCERS + NEURAL)
    def test_signature(self, name):
        ours = dict(inspect.signature(getattr(pr, name)).parameters)
        ours.pop("axis_name", None)
        theirs = inspect.signature(namesake(name)).parameters
        # Later versions of JAX may add keywords.
        described = [(p.name, p.kind, p.default) for p in ours.values() if p.name != "algorithm"]
        self.assertEqual(
            described, [(p.name, p.kind, p.default) for p in theirs.values()][: len(described)]
        )

    @parameterized.parameters(REDUCERS + NEURAL)
    def test_generated_grid(self, name):
        if jax.__version_info__ < (0, 11, 2) and name == "standardize":
            self.skipTest("the namesake has no `algorithm` yet")
        self.enter_context(default_promotion())  # The namesakes refuse much without it.
        rng = random.Random(name)
        for i in range(LONG or 30):
            (x, options), run = draw(name, rng), i % 5 == 0
            with self.subTest(f"{x.dtype} {options}"), jax.enable_x64(i % 4 == 0):
                want = outcome(namesake(name), x, options, run)
                got = outcome(getattr(pr, name), x, options, run)
                if not isinstance(want, list):
                    self.assertContainsSubset(want, got)
                    continue
                self.assertIsInstance(got, list)
                self.assertEqual(
                    [(y.shape, y.dtype) for y in got], [(y.shape, y.dtype) for y in want]
                )
                for a, b in zip(got, want, strict=True) if run else ():
                    # JAX rounds each step of its 16-bit arithmetic, and we round once.
                    narrow = [t for t in (a.dtype, x.dtype) if t.name in ("float16", "bfloat16")]
                    bound = max((4 * float(jnp.finfo(t).eps) for t in narrow), default=1e-5)
                    np.testing.assert_allclose(np.complex128(a), np.complex128(b), bound, bound)

    def test_python_scalars(self):
        for name, x in itertools.product(REDUCERS, (True, 3, 2.5)):
            got, want = getattr(pr, name)(x), namesake(name)(x)
            self.assertEqual((got.dtype, got.item()), (want.dtype, want.item()), (name, x))

    def test_strict_promotion_settings_are_respected(self):
        x, weight = jnp.ones((2, 4), jnp.bfloat16), jnp.ones(4)
        calls = [
            *(
                lambda x, n=name: getattr(pr, n)(x, -1, where=x > 0)
                for name in ("sum", "var", *NEURAL)
            ),
            lambda x: pr.prod(x, -1),
            lambda x: pr.max(x, -1),
            lambda x: pr.add_layer_norm(x, x, weight, weight)[0],
            lambda x: pr.cross_entropy(
                x, jnp.zeros(2, "uint8"), label_smoothing=0.1, ignore_index=1
            ),
            lambda x: pr.gemv(x, weight),
        ]
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            for call in calls:
                self.assertEqual(jax.grad(lambda x, f=call: f(x).sum())(x).dtype, x.dtype)
