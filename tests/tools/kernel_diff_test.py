"""The kernel diff sees a changed kernel, and nothing else."""

import pathlib
import shutil
import tempfile

import jax
from absl.testing import absltest

import pallas_reduce as pr
from tests.helpers import ROOT, require_toolchain
from tools import kernel_diff, kernel_dump


class KernelDiffTest(absltest.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def test_a_changed_constant_shows_in_the_kernels_that_have_it(self):
        changed = self.folder / "changed"
        shutil.copytree(ROOT / "pallas_reduce", changed / "pallas_reduce")
        source = changed / "pallas_reduce/_src/backends/llvm/functions.py"
        source.write_text(source.read_text().replace("terms = 5 if", "terms = 6 if"))
        for side, package in (("old", ROOT), ("new", changed)):
            kernel_diff.dump(package, "llvm", self.folder / side, r"^(logsumexp|center) .*37")
        self.assertLen(list((self.folder / "new").iterdir()), 2)
        (name,) = kernel_diff.differences(self.folder / "old", self.folder / "new")
        self.assertStartsWith(name, "logsumexp")

    def test_the_packages_path_is_no_part_of_a_kernel(self):
        require_toolchain()
        fused, x = pr.fuse(lambda x: x - x.min() * 0.37), jax.ShapeDtypeStruct((3, 50), "float32")
        (ptx,) = kernel_dump.KERNELS["mosaic"](fused, [x])
        self.assertIn(".entry", ptx)
        self.assertNotIn(str(ROOT), ptx)

    def test_a_case_that_fails_on_both_sides_or_is_missing_is_reported(self):
        sides = self.folder / "old", self.folder / "new"
        for side in sides:
            side.mkdir()
            (side / "broken").write_text("FAILED: no")
        (sides[0] / "gone").write_text("code")
        self.assertCountEqual(kernel_diff.differences(*sides), ["broken", "gone"])
