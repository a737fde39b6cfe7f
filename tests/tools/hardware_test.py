"""What `make gpu` runs, with no GPU: its checks' coverage and its supervisor."""

import pathlib
import sys
import tempfile
import time

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends.mosaic.planner.kernel import Schedule
from tests.helpers import python, require_toolchain
from tools.hardware import log, supervisor
from tools.hardware.checks import groups

# Stands in for a worker. Each check's name says what happens to it.
_WORKER = """
import os, pathlib, subprocess, sys, time
from tools.hardware import log
path, names = pathlib.Path(sys.argv[1]), sys.argv[2].split()
waiting = [name for name in names if name not in log.read(path)]
if "breaks_the_compiler" in waiting and "--one-by-one" not in sys.argv:
    os._exit(3)
for name in waiting:
    log.write(path, name, log.STARTED)
    if name == "hangs":
        path.with_suffix(".pid").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        time.sleep(100)
    if name in ("crashes", "breaks_the_compiler"):
        print("last words", flush=True), os._exit(3)
    log.write(path, name, log.PASSED)
sys.exit("upsets_the_tool" in waiting)
"""


def plans(check):
    return [record.plan for record in pr.explain(check.fn, *check.draw(0), target="h100")]


class WithAFolder(parameterized.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))


class ChecksTest(WithAFolder):
    def setUp(self):
        require_toolchain()
        super().setUp()

    def test_each_schedule_comes_first(self):
        first = next(iter(groups().values()))
        self.assertCountEqual([plans(check)[0].schedule for check in first], list(Schedule))

    @parameterized.parameters(("loops", 3), ("clusters", 2), ("racecheck", 2), ("emulator", 2))
    def test_the_persistent_loop_takes_four_steps(self, group, count):
        kernels = [plans(check)[-1].kernels[0] for check in groups()[group]]
        looping = [kernel for kernel in kernels if kernel.steps >= 4 and kernel.prefetch]
        self.assertLen(looping, count)
        self.assertEqual(any(kernel.cluster > 1 for kernel in looping), group != "loops")

    def test_the_cluster_checks_have_clusters(self):
        for check in groups()["clusters"]:
            clusters = [kernel.cluster for plan in plans(check) for kernel in plan.kernels]
            self.assertGreater(max(clusters), 1, check.name)

    @parameterized.parameters(("schedules", 0), ("quantized", 1), ("programs", 1))
    def test_a_wrong_result_fails(self, group, index):
        check = groups()[group][index]
        results = jax.device_get(jax.jit(check.fn)(*check.draw(0)))
        self.assertLessEqual(check.excess(0, results), 1)
        wrong = jax.tree.map(lambda y: np.roll(y, 1), results)
        self.assertGreater(check.excess(0, wrong), 1)

    def test_rehearsal(self):
        only = r"\[200, 128\]|CUDA graph|overlapping"
        chosen = "programs", "emulator", "steps"
        python(
            "-m",
            "tools.hardware",
            "--rehearse",
            "--only",
            only,
            "--groups",
            *chosen,
            OUT=str(self.folder),
        )
        report = (self.folder / "hardware.txt").read_text()
        self.assertIn("100.00% of the values have the card's bits", report)
        self.assertIn(
            "schedules: passed\nprograms: passed\nemulator: passed\nsteps: passed", report
        )


class SupervisorTest(WithAFolder):
    def verdicts(self, names, seconds=60):
        path, deadline = self.folder / "group.jsonl", time.monotonic() + seconds
        command = [sys.executable, "-c", _WORKER, str(path), names]
        supervisor.run(supervisor.Job(command, {}, names.split(), path), 2, lambda: deadline)
        return {name: f"{e['status']} {e['note']}".strip() for name, e in log.read(path).items()}

    @parameterized.parameters("crashes", "breaks_the_compiler")
    def test_a_crash_costs_one_check(self, name):
        self.assertEqual(
            self.verdicts(f"a {name} b"),
            {"a": "passed", name: "FAILED exit status 3: last words", "b": "passed"},
        )

    def test_a_hang_costs_one_check_and_leaves_no_child(self):
        self.assertEqual(
            self.verdicts("hangs b"), {"hangs": "FAILED no result in 2 s", "b": "passed"}
        )
        status = pathlib.Path("/proc", (self.folder / "group.pid").read_text(), "status")
        self.assertTrue(not status.exists() or "zombie" in status.read_text())

    def test_a_tools_exit_status_counts(self):
        self.assertStartsWith(self.verdicts("upsets_the_tool")[supervisor.PROCESS], "FAILED")

    def test_what_is_not_reached_fails(self):
        self.assertEqual(self.verdicts("a", seconds=-1), {"a": "FAILED not run"})
