"""Equal expressions are one node."""

import concurrent.futures
import sys

import numpy as np
from absl.testing import absltest

from pallas_reduce._src.ir import nodes
from pallas_reduce._src.ir.dtypes import FLOAT32, FLOAT64

X = nodes.placeholder("x", FLOAT32, is_row=True)


class NodeTest(absltest.TestCase):
    def test_constants_are_compared_by_their_bits(self):
        self.assertIs(X * np.nan + 1, X * np.nan + 1)
        self.assertIsNot(X + 0.0, X + -0.0)

    def test_a_long_chain_needs_no_recursion(self):
        y = X
        for _ in range(5000):
            y = -y
        other = nodes.placeholder("other", FLOAT32, is_row=True)
        order = nodes.walk(nodes.rewrite([y], replace={X: other}))
        self.assertEqual((len(order), order[0]), (5001, other))

    def test_threads_get_one_node_for_equal_expressions(self):
        def build(_):
            return [nodes.constant(i + 0.125, FLOAT64) for i in range(10_000)]

        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-6)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            built = list(pool.map(build, range(4)))
        self.assertLen({id(x) for found in built for x in found}, 10_000)
