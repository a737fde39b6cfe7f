"""Every operation keeps the documented bounds, forward and backward."""

import itertools

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from pallas_reduce._src.check.cases import OPS, Case, standard_cases
from pallas_reduce._src.check.oracle import Expected
from tests.helpers import BACKENDS, check_case

FLOATS = ("float16", "bfloat16", "float32", "float64")
GENERAL = [name for name, op in OPS.items() if op.is_general]


class AccuracyTest(parameterized.TestCase):
    @parameterized.product(backend=BACKENDS, case=list(standard_cases()))
    def test_standard_case(self, backend, case):
        check_case(case, backend)

    @parameterized.product(backend=BACKENDS, op=GENERAL)
    def test_dtypes_axes_and_masks(self, backend, op):
        layouts = [((5, 72), (-1,)), ((3, 20, 6), (1,)), ((4, 3, 10), (0, 2)), ((6, 11), (0, 1))]
        turn = GENERAL.index(op)
        for i, dtype in enumerate(FLOATS):
            shape, axes = layouts[(i + turn) % 4]
            check_case(Case(op, shape, dtype, axes, masked=(i + turn // 4) % 2 == 1), backend)


class BoundTest(parameterized.TestCase):
    """The comparison itself can fail."""

    @parameterized.parameters(("bfloat16", 2**-7), ("float16", 2**-10), ("float32", 1e-5))
    def test_an_error_of_two_units_is_over_the_bound(self, dtype, unit):
        want = Expected(np.array([1.0, 1e-3]))
        self.assertLessEqual(want.excess(want.value.astype(jnp.dtype(dtype))), 1)
        self.assertGreater(
            want.excess((want.value * [1, 1 + 2 * unit]).astype(jnp.dtype(dtype))), 1
        )

    def test_only_a_logarithm_has_an_absolute_bound(self):
        want = np.array([4e-8, 100.0])
        self.assertGreater(Expected(want).excess(np.float32([0, 100])), 1)
        logarithm = Expected(want, is_logarithm=True)
        self.assertLessEqual(logarithm.excess(np.float32([0, 100])), 1)
        self.assertGreater(logarithm.excess(np.float32([2e-5, 100])), 1)
        self.assertGreater(logarithm.excess(np.float32([0, 100.002])), 1)

    def test_special_values_must_match(self):
        for want, got in itertools.product([1.0, np.nan, np.inf, -np.inf], repeat=2):
            excess = Expected(np.array([want])).excess(np.float32([got]))
            self.assertEqual(excess == 0, str(want) == str(got))
