"""Export, the persistent compilation cache and the self-check."""

import contextlib
import io
import pathlib
import tempfile
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce import __main__ as command_line
from pallas_reduce._src.check import cases
from tests.helpers import assert_close, normal, on, python, vjp

_WITHOUT_THE_PACKAGE = """
import sys; sys.modules["pallas_reduce"] = None
import jax, numpy as np
call = jax.export.deserialize(bytearray(open("model", "rb").read())).call
x, scale = np.load("x.npy"), np.load("scale.npy")
y, pull = jax.vjp(call, x, scale)
np.savez("results.npz", y, *pull(x))
"""
_WITH_A_CACHE = """
import jax, numpy as np, pallas_reduce as pr
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
step = jax.jit(jax.grad(lambda s, x: pr.layer_norm(x, s)[:, 0].sum()))
first = step(np.ones(2, "f4"), np.float32([[1, 0]] * 4))[0:1].tolist()[0]
print(round(first), *sorted({e.split("/")[-1] for e in events if "cache_" in e.split("/")[-1][:6]}))
"""


def model(x, scale):
    return pr.softmax(pr.layer_norm(x, scale))


class ServingTest(parameterized.TestCase):
    def folder(self):
        return pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    @parameterized.parameters("batch, 8", "5, 8")
    def test_an_export_runs_without_the_package(self, shape):
        x, scale, folder = normal(0, 5, 8), normal(1, 8), self.folder()
        struct = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
        (folder / "model").write_bytes(
            jax.export.export(jax.jit(model))(struct, scale).serialize(vjp_order=1)
        )
        np.save(folder / "x", x)
        np.save(folder / "scale", scale)
        python("-c", _WITHOUT_THE_PACKAGE, cwd=folder)
        with np.load(folder / "results.npz") as results, on("llvm"):
            assert_close(list(results.values()), vjp(model, x, x, scale))

    def test_the_persistent_cache_hits_in_a_new_process(self):
        settings = dict(
            JAX_COMPILATION_CACHE_DIR=str(self.folder()),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            PALLAS_REDUCE_BACKEND="llvm",
        )
        runs = [python("-c", _WITH_A_CACHE, **settings).split() for _ in range(2)]
        self.assertEqual(runs, [["4", "cache_misses"], ["4", "cache_hits"]])

    @parameterized.parameters(("softmax", 0), ("log_softmax", 1))
    def test_check_fails_on_a_mismatch(self, stand_in, status):
        op = cases.Op(getattr(pr, stand_in), cases.oracle.softmax)
        with (
            mock.patch.dict(cases.OPS, softmax=op),
            mock.patch.object(
                command_line, "standard_cases", lambda: [cases.Case("softmax", (3, 9))]
            ),
            mock.patch.object(command_line, "whole_programs", list),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            self.assertEqual(command_line._main(["check"]), status)
        self.assertIn(f"jax {jax.__version__}", output.getvalue())
        self.assertEqual("MISMATCH" in output.getvalue(), bool(status))
