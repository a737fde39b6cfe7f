"""The shapes of a problem."""

from absl.testing import parameterized

from pallas_reduce._src.plan.problem import Problem
from tests.problems import graph_of


def scaled(shape, axes, weight, result=None):
    graph = graph_of(lambda x, w: x * w, "float32", "float32")
    return Problem.of(graph, shape, axes, [shape, weight], [result or shape])


class ProblemTest(parameterized.TestCase):
    @parameterized.parameters(
        ((2, 3, 1, 4, 5), (3, 4), (1, 1, 1, 4, 5), (6, 20), (1,)),
        ((2, 3, 4, 5), (2, 3), (2, 1, 4, 1), (2, 3, 4, 5), (2, 3)),
        ((2, 3, 4), (0, 2), (1, 1, 1), (2, 3, 4), (0, 2)),
        ((1, 1), (1,), (1, 1), (1,), ()),
    )
    def test_only_like_neighbours_merge(self, shape, axes, weight, merged, merged_axes):
        problem = scaled(shape, axes, weight).collapsed()
        self.assertEqual((problem.shape, problem.axes), (merged, merged_axes))
        self.assertEqual(problem.collapsed(), problem)

    def test_only_a_donated_operand_of_full_size_is_overwritten(self):
        problem = scaled((3, 8), (1,), (1, 8))
        x, w = problem.graph.inputs
        found = [problem.with_donated(given).in_place for given in ([], [w], [x, w])]
        self.assertEqual(found, [{}, {}, {0: 0}])

    def test_a_smaller_result_is_summed(self):
        problem = scaled((2, 3, 8), (2,), (1, 1, 8), result=(2, 1, 8))
        self.assertEqual((problem.summed, problem.looped), (((1,),), (1,)))
