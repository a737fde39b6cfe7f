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
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce import __main__ as command_line
from pallas_reduce._src import explain
from pallas_reduce._src.backends import choice
from pallas_reduce._src.check.cases import OPS, Case
from pallas_reduce._src.plan import tables
from pallas_reduce._src.tuning import bounds, search, timing
from tests.backends.property_test import LONG
from tests.helpers import ROOT, assert_close, assert_same_bits, normal, python, require_toolchain
from tools.ptx import harness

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
    for settings in search.variations({"backend": backend}):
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
        return mock.patch.object(timing, "speedup", return_value=2.0)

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

        with mock.patch.object(timing, "_seconds", seconds):
            self.assertEqual(timing.speedup(max, min, 25) > 1, wins)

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

    @parameterized.parameters(
        ("9999999x9999999", "9999999x9999999 is too large"),
        (f"{10**30}x2", "too large"),
        ("2x3x8 --ops gemv", "matrix.*2x3x8"),
        ("8x0", "not a shape"),
        ("x".join("1" * 70), "not a shape"),
        ("8x8 --axis 2", "--axis 2 .* 8x8"),
        ("8x8 --budget inf", "budget"),
        ("8x8 --path ~nobody_here/x", "path '~nobody_here/x'"),
        ("8x8 --path FOLDER", "must name a file"),
        ("8x8 --path FOLDER/loop", "symbolic links"),
        ("8x8 --path /dev/null/x", "Not a directory"),
        (f"8x8 --path {'n' * 5000}", "too long"),
    )
    def test_a_bad_command_line_gets_a_message(self, arguments, message):
        (self.path.parent / "loop").symlink_to("loop")
        arguments = arguments.replace("FOLDER", str(self.path.parent)).split()
        with (
            contextlib.redirect_stderr(io.StringIO()) as output,
            self.assertRaises(SystemExit) as end,
        ):
            command_line._main(["tune", *arguments])
        self.assertEqual(end.exception.code, 2)
        self.assertRegex(output.getvalue(), message)

    def test_a_softcap_keeps_one_back_end_whatever_is_tuned(self):
        gradient = jax.value_and_grad(
            lambda x: pr.cross_entropy(x, jnp.arange(64), softcap=3).sum()
        )
        with self.every_challenger_wins():
            results = pr.tune(gradient, X, candidates=[{"backend": "xla"}], progress=False)
        self.assertEqual([result.plan for result in results], [None, None])
        problem, _, target = explain.calls_in(gradient, [X], None)[1]
        key = tables.key_of(problem.collapsed(), target.device)
        tables.save(self.path, key, "by hand", {"backend": "xla"}, choice.OPTIONS)
        self.assertEqual([record.backend for record in pr.explain(gradient, X)], ["llvm", "llvm"])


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
            operands = search._operands(problem, signed=True)
            (plain,) = search._compile(problem, choice.Choice("xla", ""), target, [operands])()
            keeps_bounds = bounds.judge_for(problem, operands, plain)
            candidates = candidates_of(problem, target, backend)
            self.assertGreater(len(candidates), 3)
            for candidate, settings in candidates.items():
                with (
                    self.subTest(str(settings)),
                    contextlib.nullcontext([1]) if is_cpu else harness.emulated() as runs,
                ):
                    (got,) = jax.device_get(
                        search._compile(problem, candidate, target, [operands])()
                    )
                    self.assertNotEmpty(runs)
                    self.assertTrue(keeps_bounds(got))
                    for a, b in zip(got, plain, strict=True):
                        rtol = 2**-7 if a.itemsize == 2 else 2e-5
                        assert_close(a, b, rtol=rtol, atol=2e-5 * np.abs(np.float32(b)).max())


def judged(fn, *args):
    """For each call, the default plan's results and the tuner's judge of them."""
    for problem, requested, target in explain.calls_in(fn, args, None):
        operands = search._operands(problem, signed=True)
        plans = choice.Choice("xla", ""), choice.choose(problem, requested, target)
        plain, ours = (search._compile(problem, plan, target, [operands])()[0] for plan in plans)
        yield jax.device_get(ours), bounds.judge_for(problem, operands, plain)


class BoundsTest(parameterized.TestCase):
    @parameterized.parameters(
        Case(op, (64, 1000), ("float32", "bfloat16")[i % 2]) for i, op in enumerate(OPS)
    )
    def test_right_results_pass_and_a_small_error_does_not(self, case):
        with pr.use_backend("llvm"):
            calls = list(judged(case.compute, *case.arguments))
        for results, keeps_bounds in calls:
            self.assertTrue(keeps_bounds(results))
            y = results[0]
            if jnp.issubdtype(y.dtype, jnp.floating):
                # A product's bound grows with the length of the row.
                error = 2**-4 if y.itemsize == 2 or case.op == "prod" else 2e-4
                wrong = np.where(abs(y) == np.nanmax(abs(y)), y * (1 + error), y).astype(y.dtype)
                self.assertEqual(keeps_bounds([wrong, *results[1:]]), not y.any())

    @parameterized.parameters("bfloat16", "float16", "float32", "float64")
    def test_small_probabilities_count_as_much_as_large_ones(self, dtype):
        with jax.enable_x64(dtype == "float64"):
            (((y,), keeps_bounds),) = judged(pr.softmax, jax.ShapeDtypeStruct((64, 4096), dtype))
        unit = {"float32": 1e-5, "float64": 1e-13}.get(dtype, float(jnp.finfo(dtype).eps))
        self.assertTrue(keeps_bounds([y]))
        self.assertFalse(keeps_bounds([np.where(y < y.max() / 33, 0, y).astype(y.dtype)]))
        smallest = y[y >= jnp.finfo(dtype).tiny].min()  # Subnormal numbers have fewer digits.
        for factor in (1 + 4 * unit, 1 - 4 * unit, np.nan):
            self.assertFalse(keeps_bounds([np.where(y == smallest, y * factor, y).astype(y.dtype)]))

    def test_a_gpus_operands_are_rotated_inside_one_executable(self):
        copies = timing.copies_of([jnp.asarray(X)], 5 * X.nbytes)
        self.assertLen({x.unsafe_buffer_pointer() for (x,) in copies}, 5)
        run = timing.compile_over(lambda xs: [pr.softmax(*xs)], copies)
        self.assertEqual(run.func.as_text().count("pallas_reduce_kernel"), 5)
        assert_same_bits(run(), [[pr.softmax(X)]] * 5)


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

    def test_an_unknown_back_end_costs_only_its_own_entry(self):
        content = json.loads(SAMPLE.read_text())
        unknown = content["entries"][0] | {"length": 7, "plan": {"backend": "metal", "simd": 2}}
        content["entries"].insert(0, unknown)
        self.path.write_text(json.dumps(content))
        with self.assertWarnsRegex(RuntimeWarning, "unknown back end 'metal'.*entry is skipped"):
            self.assertEqual(self.sample_plan().reason, f"tuned, from {self.path}")
        with self.every_challenger_wins():
            pr.tune(pr.center, X[:2], candidates=[NARROW], progress=False)
        *old, new = json.loads(self.path.read_text())["entries"]
        self.assertEqual((old, new["plan"]), (content["entries"], NARROW))

    def test_an_unknown_home_folder_only_warns(self):
        os.environ[tables.VARIABLE] = "~nobody_here/tuning.json"
        with self.assertWarnsRegex(RuntimeWarning, "~nobody_here.*not known"):
            self.assertEqual(self.sample_plan().reason, "the default for h100")
        with self.every_challenger_wins(), self.assertWarnsRegex(RuntimeWarning, "not saved"):
            pr.tune(pr.center, X[:2], candidates=[NARROW], progress=False)
        self.assertFalse(os.path.exists("~nobody_here"))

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
