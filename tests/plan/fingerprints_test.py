"""Tuning files find a program by its fingerprint, so a changed one loses users their plans.

`tests/data/fingerprints.json` holds those of the first release, on jax 0.12.1. If one has to
change, the changelog must tell users to tune that operation again.
"""

import json

import jax
from absl.testing import absltest, parameterized

from pallas_reduce._src.check.cases import standard_cases
from pallas_reduce._src.explain import report
from tests.helpers import ROOT

PINNED = json.loads((ROOT / "tests/data/fingerprints.json").read_text())
CASES = {str(case): case for case in standard_cases()}


def fingerprints(fn, types):
    return [call.problem.graph.fingerprint for call in report.calls_in(fn, types, "cpu")]


@absltest.skipIf(jax.__version__ != "0.12.1", "each jax writes some derivatives in its own way")
class FingerprintsTest(parameterized.TestCase):
    @parameterized.parameters(*PINNED)
    def test_stored_plans_still_find_their_program(self, name):
        case = CASES[name]
        mask, _, *operands = case.types
        found = {
            "forward": fingerprints(case.call, [mask, *operands]),
            "training": fingerprints(case.compute, case.types),
        }
        self.assertEqual(found, PINNED[name])
