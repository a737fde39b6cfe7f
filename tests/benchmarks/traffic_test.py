"""The bytes of compiled programs, against counts by hand."""

import types

import jax
from absl.testing import parameterized
from jax import lax

import pallas_reduce as pr
from benchmarks import traffic
from tests.helpers import require_toolchain
from tools.ptx import offline

STEP = 4 * 256  # The bytes of one of the eight rows below.
_MODULE = """
%read (p: f32[8,256], i: s32[]) -> f32[1,256] {
  %p = f32[8,256]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %row = f32[1,256]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,256}
}

%write (p: f32[8,256], u: f32[1,256], i: s32[]) -> f32[8,256] {
  %p = f32[8,256]{1,0} parameter(0)
  %u = f32[1,256]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %new = f32[8,256]{1,0} dynamic-update-slice(%p, %u, %i, %i)
}

%negated (p: f32[1,256]) -> f32[1,256] {
  %p = f32[1,256]{1,0} parameter(0)
  ROOT %y = f32[1,256]{1,0} negate(%p)
}

ENTRY %main (x: f32[8,256], r: f32[1,256], n: s32[]) -> f32[] {
  %x = f32[8,256]{1,0} parameter(0)
  %r = f32[1,256]{1,0} parameter(1)
  %n = s32[] parameter(2)
  LINES
}
"""
_ROW, _ALL = "f32[1,256]{1,0}", "f32[8,256]{1,0}"
# Each has one launch, which moves two rows and perhaps an index.
LAUNCHES = {
    "a slice in the background": [
        f"%s = (({_ALL}, s32[]), {_ROW}, u32[]) fusion-start(%x, %n), kind=kLoop, calls=%read",
        f"%d = {_ROW} fusion-done(%s)",
    ],
    "an update in the background": [
        f"%s = (({_ALL}, {_ROW}), {_ALL}, u32[]) fusion-start(%x, %r, %n), calls=%write",
        f"%d = {_ALL} fusion-done(%s)",
    ],
    "a copy in the background": [
        f"%s = ({_ROW}, {_ROW}, u32[]) copy-start(%r)",
        f"%d = {_ROW} copy-done(%s)",
    ],
    "a computation in the background": [
        f"%s = (({_ROW}), {_ROW}) async-start(%r), calls=%negated",
        f"%d = {_ROW} async-done(%s)",
    ],
    "a bare slice": [f"%y = {_ROW} slice(%x), slice={{[1:2], [0:256]}}"],
    "a bare update": [f"%y = {_ALL} dynamic-update-slice(%x, %r, %n, %n)"],
    "a loop of unknown length": [f"%y = {_ROW} while(%r), condition=%read, body=%negated"],
    "a branch": [f"%y = {_ROW} conditional(%n, %r), branch_computations={{%negated}}"],
}


class TrafficTest(parameterized.TestCase):
    @parameterized.parameters(list(LAUNCHES))
    def test_only_the_bytes_that_move_count(self, name):
        text = _MODULE.replace("LINES", "\n  ".join(LAUNCHES[name]))
        launches, moved = traffic.hlo_traffic(types.SimpleNamespace(as_text=lambda: text))
        self.assertEqual(launches, 1)
        self.assertIn(moved, (2 * STEP, 2 * STEP + 4))

    def test_a_kernel_inside_a_slice_fusion_is_ours(self):
        require_toolchain()
        xs = jax.ShapeDtypeStruct((8, 64, 256), "float32")
        compiled = offline.compile_for(lambda xs: lax.map(pr.softmax, xs), xs)
        (ours,) = (x for x in traffic.kernels(compiled) if x.is_ours)
        self.assertIn("slice_fusion", ours.name)
        self.assertAlmostEqual(ours.moved / (4 * xs.size), 2, places=3)
