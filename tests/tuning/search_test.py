"""The tuner: what it chooses and saves. No test depends on a real time."""

import contextlib
import io
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce import __main__ as command_line
from pallas_reduce._src.backends import execute
from pallas_reduce._src.backends.catalog import OPTIONS
from pallas_reduce._src.backends.llvm import host
from pallas_reduce._src.explain import report
from pallas_reduce._src.plan import tuning_files
from pallas_reduce._src.tuning import timing
from tests.helpers import (
    assert_same_bits,
    python,
)
from tests.tuning.fixtures import NARROW, WithAFile, X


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
        default = max(host.this().vector_bytes, 32)
        self.assertEqual([r.plan.kernels[0].lanes for r in records], [8, 8, default])
        assert_same_bits(
            jax.jit(lambda x: pr.softmax(x))(X[:1]), jax.jit(lambda x: pr.softmax(x))(X)[:1]
        )
        script = "import numpy, pallas_reduce as pr;"
        script += "print(pr.explain(pr.softmax, numpy.ones((7, 256), 'f4')))"
        self.assertIn(
            f"tuned, from {path}: vectors of 8",
            python("-c", script, **{tuning_files.VARIABLE: str(path)}),
        )
        with pr.use_backend("xla"):
            self.assertEqual(pr.explain(pr.softmax, X)[0].backend, "xla")

    @parameterized.parameters("wrong result", "failed with RuntimeError")
    def test_a_faulty_candidate_is_reported_and_never_chosen(self, fault):
        real = execute.execute

        def sabotaged(plan, *args):
            if getattr(plan.kernels[0], "lanes", 0) != 8:
                return real(plan, *args)
            if "failed" in fault:
                raise RuntimeError("no")
            return [y.at[5, 5].mul(2) for y in real(plan, *args)]

        with (
            self.every_challenger_wins(),
            mock.patch.object(execute, "execute", sabotaged),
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
        problem, _, target = report.calls_in(gradient, [X], None)[1]
        key = tuning_files.key_of(problem.collapsed(), target.device)
        tuning_files.save(self.path, key, "by hand", {"backend": "xla"}, OPTIONS)
        self.assertEqual([record.backend for record in pr.explain(gradient, X)], ["llvm", "llvm"])
