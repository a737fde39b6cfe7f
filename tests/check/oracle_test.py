"""The comparison with float64 can itself fail."""

import itertools
import warnings

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from pallas_reduce._src.check.oracle import Expected


class BoundTest(parameterized.TestCase):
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

    @parameterized.parameters(0, 1)
    def test_special_values_must_match_and_raise_no_warning(self, slack):
        for want, got in itertools.product([1.0, np.nan, np.inf, -np.inf], repeat=2):
            with warnings.catch_warnings(action="error"):
                excess = Expected(np.array([want]), slack=slack).excess(np.float32([got]))
            self.assertEqual(excess == 0, str(want) == str(got))
