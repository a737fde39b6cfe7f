"""A sum that picks one position is a load, and still gives what the sum would."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.plan import picks
from tests.helpers import assert_same_bits, normal, on


@pr.fuse
def picked(x, weight, position):
    return jnp.where(jnp.arange(x.size) == position, x * weight, 0).sum()


class PicksTest(parameterized.TestCase):
    @parameterized.product(backend=["llvm", "ptx"], length=[5, 4099, 300_001])
    def test_each_edge_of_the_row(self, backend, length):
        positions = np.array([0, length - 1, length, -1, -(2**31), 2**31 - 1, 2, length // 2], "i4")
        x = np.full((len(positions), length), np.nan, "f4")
        weight = np.abs(normal(0, length))
        want = np.zeros(len(positions), "f4")
        for row in (0, 1, 7):
            x[row, positions[row]] = row + 2
            want[row] = x[row, positions[row]] * weight[positions[row]]
        x[6, 2] = -0.0
        with on(backend):
            got = jax.jit(lambda *args: picked(*args))(x, weight, positions[:, None])
            assert_same_bits(got, want)

    def test_is_found_in_cross_entropy(self):
        (record,) = pr.explain(pr.cross_entropy, normal(0, 4, 9), np.zeros(4, "i4"))
        problem = record.plan.kernels[0].problem
        self.assertLen(picks.loaded(problem), 1)
