"""What import-linter's layers cannot see: circles within a layer, and the folders around them."""

import ast
import graphlib

from absl.testing import absltest

from tests.helpers import ROOT


def modules():
    for folder in ("pallas_reduce", "tools", "benchmarks", "examples", "tests"):
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            yield name.removesuffix(".__init__"), path


def imports():
    """For each module, the project's modules that it imports, inside functions too."""
    paths = dict(modules())
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for statement in ast.walk(ast.parse(path.read_text())):
            if isinstance(statement, ast.Import):
                found[name].update(alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                inner = (f"{statement.module}.{alias.name}" for alias in statement.names)
                found[name].update(x if x in paths else statement.module for x in inner)
    return {name: imported & paths.keys() for name, imported in found.items()}


class ImportsTest(absltest.TestCase):
    def test_there_is_no_circle_and_only_tests_import_tests(self):
        graph = imports()
        self.assertGreater(len(list(graphlib.TopologicalSorter(graph).static_order())), 100)
        users = {name for name in graph if any(x.startswith("tests") for x in graph[name])}
        self.assertEqual({name.partition(".")[0] for name in users}, {"tests"})
