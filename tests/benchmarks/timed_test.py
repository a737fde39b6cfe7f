"""The timed benchmark's cases, floors and peers, with no GPU."""

import importlib.util
import json
import pathlib
import tempfile

import jax
from absl.testing import parameterized

import pallas_reduce as pr
from benchmarks import timed
from benchmarks.traffic import hlo_traffic
from benchmarks.workloads import WORKLOADS
from pallas_reduce._src.backends.mosaic.planner.kernel import Schedule
from tests.helpers import python, require_toolchain
from tools.ptx import offline


class BenchmarkTest(parameterized.TestCase):
    def test_each_schedule_comes_first(self):
        require_toolchain()
        schedules = []
        for case in timed.gpu_cases()[: len(Schedule)]:
            fn, args = next(timed.trials(case)).programs["ours"]
            schedules.append(pr.explain(fn, *args, target="h100")[0].schedule)
        self.assertCountEqual(schedules, list(Schedule))

    @parameterized.parameters(op for op, workload in WORKLOADS.items() if workload.has_gradient)
    def test_the_floor_is_what_our_kernels_move(self, op):
        require_toolchain()
        *_, trial = timed.trials(timed.Case(op, (32768, 4096), "bfloat16"))
        fn, args = trial.programs["ours"]
        self.assertBetween(hlo_traffic(offline.compile_for(fn, *args))[1] / trial.floor, 1, 1.02)

    def test_rehearsal(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        only = r"^(layer_norm|gemv_int4) bfloat16.*4096\]$|softmax.*axis"
        options = "--gpu-cases", 2**17, "--seconds", 0, "--only", only
        printed = python("-m", "benchmarks", *options, OUT=str(folder))
        report = json.loads((folder / "timed.json").read_text())
        self.assertLen(report["rows"], 5)
        self.assertContainsSubset({"ours", "xla", "copy"}, report["rows"][-1]["seconds"])
        has_torch = any("torch" in row["seconds"] for row in report["rows"])
        self.assertEqual("Left out torch" in printed, not has_torch)
        self.assertGreater((folder / "timed.png").stat().st_size, 5000)


class HandWrittenPeerTest(parameterized.TestCase):
    @parameterized.parameters(("softmax", 0), ("layer_norm", 2))
    def test_compiles_for_an_h100(self, op, weights):
        require_toolchain("triton")
        if importlib.util.find_spec("jax_triton") is None:
            self.skipTest("needs the `peers` extra")
        from benchmarks import triton_kernels

        x = jax.ShapeDtypeStruct((64, 1000), "bfloat16")
        args = x, *[x.update(shape=x.shape[1:])] * weights, x
        text = offline.compile_for(getattr(triton_kernels, op), *args).as_text()
        self.assertEqual(text.count('custom_call_target="triton_kernel_call'), 2)
