"""The tuner: what it may choose, and the files that it keeps. No test depends on a real time."""

import contextlib
import dataclasses
import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce import __main__ as command_line
from pallas_reduce._src import explain, tuning
from pallas_reduce._src.backends import choice
from pallas_reduce._src.check.cases import Case
from pallas_reduce._src.plan import tables
from tests.backends.property_test import LONG
from tests.helpers import ROOT, assert_close, assert_same_bits, normal, python, require_toolchain
from tests.ptx import harness

SAMPLE = ROOT / "tests/data/tuning_version_1.json"
X = normal(0, 64, 256)
LARGE = jax.ShapeDtypeStruct((512, 4096), "bfloat16")
NARROW = {"backend": "llvm", "lanes": 8}

_SAVE_MANY = """
import pathlib, sys
from pallas_reduce._src.backends.choice import OPTIONS
from pallas_reduce._src.plan import tables
print(flush=True), input()
for length in range(60):
    key = tables.Key(sys.argv[2], "program", "float32", length, "rows")
    assert tables.save(pathlib.Path(sys.argv[1]), key, "name", {"backend": "xla"}, OPTIONS)
"""


def candidates_of(problem, target, backend):
    """The distinct valid plans one setting away from a back end's default."""
    found = {}
    for settings in tuning.variations({"backend": backend}):
        with contextlib.suppress(ValueError):
            found.setdefault(choice.planned(problem, target, settings, ""), settings)
    return found


class WithAFile(parameterized.TestCase):
    def setUp(self):
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "tuning.json")
        self.enter_context(mock.patch.dict(os.environ, {tables.VARIABLE: str(self.path)}))
        self.enter_context(mock.patch.object(tables, "_given", []))
        # Clearing every cache of the process would slow the other tests down.
        self.cleared = self.enter_context(mock.patch.object(jax, "clear_caches"))

    def every_challenger_wins(self):
        return mock.patch.object(tuning, "speedup", return_value=2.0)

    def sample_plan(self):
        return pr.explain(pr.softmax, LARGE, target="h100")[0]


class TuneTest(WithAFile):
    def test_a_real_search_covers_forward_and_backward_calls(self):
        gradient = jax.value_and_grad(lambda x: pr.layer_norm(x)[:, 0].sum())
        with contextlib.redirect_stderr(io.StringIO()) as bar:
            results = pr.tune(gradient, X, budget=3)
        self.assertEqual(
            [(r.name, r.rejected) for r in results], [("layer_norm", ()), ("layer_norm_bwd", ())]
        )
        self.assertIn("100%", bar.getvalue())
        for result, record in zip(results, pr.explain(gradient, X), strict=True):
            self.assertEqual(result.plan is not None, result.speedup > 1)
            self.assertEqual(result.plan is not None, "tuned" in record.reason)

    def test_a_new_process_uses_the_winner_for_any_number_of_rows(self):
        path = self.path.with_name("elsewhere.json")
        with self.every_challenger_wins():
            (result,) = pr.tune(pr.softmax, X, path=path, candidates=[NARROW], progress=False)
        self.assertEqual(result.plan, NARROW)
        self.cleared.assert_called_once()
        records = [pr.explain(pr.softmax, x)[0] for x in (X, X[:1], X[:, :100])]
        self.assertEqual([r.plan.lanes for r in records], [8, 8, 32])
        assert_same_bits(
            jax.jit(lambda x: pr.softmax(x))(X[:1]), jax.jit(lambda x: pr.softmax(x))(X)[:1]
        )
        script = "import numpy, pallas_reduce as pr;"
        script += "print(pr.explain(pr.softmax, numpy.ones((7, 256), 'f4')))"
        self.assertIn(
            f"tuned, from {path}: vectors of 8",
            python("-c", script, **{tables.VARIABLE: str(path)}),
        )
        with pr.use_backend("xla"):
            self.assertEqual(pr.explain(pr.softmax, X)[0].backend, "xla")

    @parameterized.parameters("wrong result", "failed with RuntimeError")
    def test_a_faulty_candidate_is_reported_and_never_chosen(self, fault):
        execute = choice.execute

        def sabotaged(problem, chosen, *args):
            if getattr(chosen.plan, "lanes", 0) != 8:
                return execute(problem, chosen, *args)
            if "failed" in fault:
                raise RuntimeError("no")
            return [y.at[5, 5].mul(2) for y in execute(problem, chosen, *args)]

        with (
            self.every_challenger_wins(),
            mock.patch.object(choice, "execute", sabotaged),
            self.assertWarnsRegex(RuntimeWarning, fault),
        ):
            (result,) = pr.tune(pr.softmax, X, candidates=[NARROW], progress=False)
        self.assertIsNone(result.plan)
        self.assertIn(f"candidates=[{NARROW}]", result.rejected[0])
        self.assertFalse(self.path.exists())

    @parameterized.parameters(
        (1.0, 0.0, False), (1.02, 0.0, False), (1.1, 0.5, False), (1.1, 0.01, True)
    )
    def test_a_winner_must_beat_the_noise(self, gain, noise, wins):
        jitter = iter(np.exp(noise * np.tile(np.linspace(-1, 1, 25), 2)))

        def seconds(run, _):
            return 1.0 if run is min else next(jitter) / gain

        with mock.patch.object(tuning, "_seconds", seconds):
            self.assertEqual(tuning.speedup(max, min, 25) > 1, wins)

    def test_a_short_second_search_keeps_the_winner(self):
        with self.every_challenger_wins():
            pr.tune(pr.softmax, X, candidates=[NARROW], progress=False)
            (again,) = pr.tune(pr.softmax, X, budget=0.001, progress=False)
        self.assertEqual(again.plan, NARROW)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "tune: budget"):
            pr.tune(pr.softmax, X, budget=0)
        with self.assertRaisesRegex(ValueError, "tune: .* invalid lanes 7"):
            pr.tune(pr.softmax, X, candidates=[NARROW | {"lanes": 7}])

    def test_the_command_line(self):
        arguments = ["tune", "8x64", "--ops", "rms_norm", "--budget", "0.01"]
        with self.every_challenger_wins(), contextlib.redirect_stdout(io.StringIO()) as output:
            self.assertEqual(command_line._main(arguments), 0)
        self.assertRegex(output.getvalue(), r"(?s)rms_norm_bwd\[8, 64\]: 2.00x.*tuning.json")
        x = X[:, :64].astype("bfloat16")
        self.assertIn("tuned", pr.explain(pr.rms_norm, x, x[0])[0].reason)


class CandidateTest(parameterized.TestCase):
    @parameterized.product(
        [
            dict(backend="mosaic", case=Case("layer_norm", (5, 2048), "bfloat16")),
            dict(backend="triton", case=Case("softmax", (9, 200))),
            dict(backend="llvm", case=Case("softmax", (2, 1001), "bfloat16")),
            *(
                dict(backend=backend, case=case)
                for backend in ("mosaic", "triton", "llvm") * bool(LONG)
                for case in (
                    Case("softmax", (3, 1031), "bfloat16"),
                    Case("layer_norm", (2, 100, 24), axes=(1,)),
                    Case("cross_entropy", (3, 5000)),
                    Case("rms_norm", (3, 9, 4, 16), axes=(1, 3)),
                )
            ),
        ]
    )
    def test_every_candidate_is_right(self, backend, case):
        is_cpu = backend == "llvm"
        if is_cpu:  # Chunk sizes differ only on a large array.
            case = dataclasses.replace(case, shape=(200 * case.shape[0], *case.shape[1:]))
        else:
            require_toolchain(backend)
        for problem, _, target in explain.calls_in(
            case.compute, case.arguments, None if is_cpu else "h100"
        ):
            operands = tuning._operands(problem, signed=True)
            want = tuning._compile(problem, choice.Choice("xla", ""), target, operands)()
            candidates = candidates_of(problem, target, backend)
            self.assertGreater(len(candidates), 3)
            for candidate, settings in candidates.items():
                with (
                    self.subTest(str(settings)),
                    contextlib.nullcontext([1]) if is_cpu else harness.emulated() as runs,
                ):
                    got = jax.device_get(tuning._compile(problem, candidate, target, operands)())
                    self.assertNotEmpty(runs)
                    for a, b in zip(got, want, strict=True):
                        assert_close(
                            a,
                            b,
                            rtol=2**-7 if a.itemsize == 2 else 2e-5,
                            atol=2e-5 * np.abs(np.float32(b)).max(),
                        )


class FileTest(WithAFile):
    def setUp(self):
        super().setUp()
        if choice.mosaic.unavailable():
            self.skipTest("the sample has a Mosaic plan")

    @parameterized.parameters(
        ("utf-8", "\n", 1), ("utf-8-sig", "\r\n", "\t"), ("utf-16", "\r\n", 4), ("utf-8", "", None)
    )
    def test_version_1_loads_however_it_was_saved(self, encoding, newline, indent):
        text = json.dumps(json.loads(SAMPLE.read_text()), indent=indent, sort_keys=True)
        self.path.write_bytes(text.replace("\n", newline).encode(encoding))
        with warnings.catch_warnings(action="error"):
            record = self.sample_plan()
        self.assertEqual(
            (record.reason, record.plan.kernels[0].threads), (f"tuned, from {self.path}", 256)
        )

    @parameterized.parameters(
        ("not valid JSON", '"entries"', "entries"),
        ("version 2", '"version": 1', '"version": 2'),
        ("no version", '"version": 1', '"version": "1"'),
        ("larger than 16 MB", "{", "PADDING{"),
        ("no int 'length'", '"length": 4096', '"length": null'),
        ("unknown back end 'cuda'", '"mosaic"', '"cuda"'),
        ("invalid threads 300", '"threads": 256', '"threads": 300'),
        ("invalid colour", '"threads"', '"colour"'),
        ("softmax is invalid: the vector", '"threads": 256', '"vector": 32'),
    )
    def test_a_bad_file_is_named_and_left_alone(self, cause, old, new):
        content = SAMPLE.read_text().replace(old, new, 1).replace("PADDING", " " * 16_000_001)
        self.path.write_text(content)
        with self.assertWarnsRegex(RuntimeWarning, f"{self.path}.*{cause}"):
            self.assertEqual(self.sample_plan().reason, "the default for h100")
        if "softmax" not in cause:
            with self.every_challenger_wins(), self.assertWarnsRegex(RuntimeWarning, "not saved"):
                pr.tune(pr.center, X[:2], candidates=[NARROW], progress=False)
        self.assertEqual(self.path.read_text(), content)

    def test_a_shipped_table_yields_to_the_users_file(self):
        with mock.patch.object(tables, "_SHIPPED", SAMPLE.parent):
            self.assertEqual(self.sample_plan().reason, f"tuned, from {SAMPLE}")
            key = tables.Key(
                *(
                    json.loads(SAMPLE.read_text())["entries"][0][f.name]
                    for f in dataclasses.fields(tables.Key)
                )
            )
            tables.save(self.path, key, "softmax", {"backend": "xla"}, choice.OPTIONS)
            self.assertEqual(self.sample_plan().backend, "xla")

    def test_two_processes_lose_nothing(self):
        self.path.write_text(SAMPLE.read_text())
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)
        writers = [
            subprocess.Popen([sys.executable, "-c", _SAVE_MANY, self.path, name], **pipes)
            for name in "ab"
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:  # Both are ready, so they now write at once.
            writer.stdin.write(b"\n")
            writer.stdin.close()
        self.assertEqual([writer.wait(120) for writer in writers], [0, 0])
        self.assertLen(json.loads(self.path.read_text())["entries"], 122)
