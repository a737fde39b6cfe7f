"""A tuning file of its own for each test."""

import os
import pathlib
import tempfile
from unittest import mock

import jax
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.plan import tuning_files
from pallas_reduce._src.tuning import timing
from tests.helpers import ROOT, normal

SAMPLE = ROOT / "tests/data/tuning_version_1.json"
X = normal(0, 64, 256)
LARGE = jax.ShapeDtypeStruct((512, 4096), "bfloat16")
NARROW = {"backend": "llvm", "lanes": 8}


class WithAFile(parameterized.TestCase):
    def setUp(self):
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "tuning.json")
        self.enter_context(mock.patch.dict(os.environ, {tuning_files.VARIABLE: str(self.path)}))
        self.enter_context(mock.patch.object(tuning_files, "_given", []))
        # Clearing every cache of the process would slow the other tests down.
        self.cleared = self.enter_context(mock.patch.object(jax, "clear_caches"))

    def every_challenger_wins(self):
        return mock.patch.object(timing, "speedup", return_value=2.0)

    def sample_plan(self):
        return pr.explain(pr.softmax, LARGE, target="h100")[0]
