"""Chunks of classes take all that they know of a fold from its monoid."""

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.ir import monoids
from pallas_reduce._src.program.fold import fold, positions
from tests.head import chunking
from tests.head.chunking import W, X, chunk_counts
from tests.helpers import assert_close, f64

LOGITS = f64(X) @ f64(W)
DECLARED = [x for x in vars(monoids).values() if isinstance(x, monoids.Monoid)]


def operands(monoid, z):
    if monoid in (monoids.ARGMAX, monoids.ARGMIN):
        return z, positions(z)
    special = {monoids.ALL: z > -3, monoids.ANY: z > 3, monoids.PROD: 1 + z / 99}
    return [special.get(monoid, z)]


def sum_of_squares():
    """Its state is no operand: a fold of partial sums would square them again."""

    def state_of(counts, x):
        return monoids.SUM.state_of(counts, x * x)

    return monoids.Monoid("squares", lambda _: (0,), state_of, monoids.SUM.merge)


class MonoidsTest(chunking.ChunkedTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(pr.use_backend("xla"))

    def run_on_logits(self, row):
        """The results, and the number of chunks: 6 of classes, or 4 of tokens."""

        def fn(x, w):
            return pr.fuse(row)(pr.Logits(x, w))

        return jax.jit(fn)(X, W), chunk_counts(fn, X, W)[0]

    @parameterized.named_parameters((x.name, x) for x in DECLARED)
    def test_overlapping_chunks_give_the_state_of_the_whole_row(self, monoid):
        def row(z):
            return fold(monoid, *operands(monoid, z))

        got, count = self.run_on_logits(row)
        self.assertEqual(count, 6 if monoid.folds_its_states else 4)
        assert_close(got, pr.fuse(row)(LOGITS.astype("f4")), atol=1e-5)

    def test_a_new_monoid_that_declares_nothing_gets_whole_rows(self):
        got, count = self.run_on_logits(lambda z: fold(sum_of_squares(), z)[0])
        self.assertEqual(count, 4)
        assert_close(got, np.square(LOGITS).sum(-1))

    def test_a_new_monoid_counts_the_overlap_once(self):
        formulas = monoids.SUM.identity, monoids.SUM.state_of, monoids.SUM.merge
        new = monoids.Monoid("new", *formulas, folds_its_states=True)
        got, count = self.run_on_logits(lambda z: fold(new, z)[0])
        self.assertEqual(count, 6)
        assert_close(got, LOGITS.sum(-1), atol=1e-5)
