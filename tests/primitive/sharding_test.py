"""Meshes: kernels on each shard, and no collective but the ones that the mathematics needs."""

import collections
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P
from jax.sharding import AxisType

import pallas_reduce as pr
from tests.helpers import ROOT, assert_close, normal
from tests.primitive.meshes import collectives_in, kernels_in, mesh_of, train
from tools.ptx import offline

X, G, SCALE = normal(0, 16, 64), normal(1, 16, 64), normal(2, 64)
LABELS = np.arange(16, dtype="i4") * 4 + 1


def norm(x, scale):
    return pr.softmax(pr.rms_norm(x, scale))


class ShardingTest(parameterized.TestCase):
    def run_sharded(self, fn, args, specs, mesh, target="cpu", reference=None):
        """Checks the values on a CPU. Returns the counts of kernels and of each collective."""
        shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
        structs = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s)
            for x, s in zip(args, shardings, strict=True)
        ]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            traced = jax.jit(fn).trace(*structs)
            compiled = offline.compile_lowered(
                traced.lower(lowering_platforms=("cpu" if target == "cpu" else "cuda",))
            )
        if target == "cpu":
            got = compiled(*map(jax.device_put, args, shardings))
            with pr.use_backend("xla"):
                assert_close(got, jax.jit(reference or fn)(*args), atol=1e-5)
        return kernels_in(compiled), collections.Counter(
            kind for kind, _ in collectives_in(compiled)
        )

    @parameterized.product(style=["explicit", "shard_map", "auto"], target=["cpu", "h100"])
    def test_sharded_rows_need_only_the_weight_gradients_sum(self, style, target):
        mesh = mesh_of(AxisType.Auto if "auto" in style else AxisType.Explicit, target)
        fn = (
            jax.shard_map(norm, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
            if style == "shard_map"
            else norm
        )
        kernels, collectives = self.run_sharded(
            train(fn), (G, X, SCALE), (P("d"), P("d"), P()), mesh, target, train(norm)
        )
        self.assertEqual((kernels, collectives), (4, {"all-reduce": 1}))

    @parameterized.parameters(True, False)
    def test_the_xla_back_end_keeps_rows_where_they_are(self, is_manual):
        mesh, specs = mesh_of(AxisType.Explicit), (P("d"), P())
        fn = jax.shard_map(norm, mesh=mesh, in_specs=specs, out_specs=P("d")) if is_manual else norm
        with pr.use_backend("xla"):
            counts = self.run_sharded(
                train(fn), (G, X, SCALE), (P("d"), *specs), mesh, "cpu", train(norm)
            )
        self.assertEqual(counts, (0, {"all-reduce": 1}))

    @parameterized.parameters([AxisType.Auto], [(AxisType.Explicit, AxisType.Auto)])
    def test_auto_axes_have_kernels_and_no_gather(self, kind):
        mesh, spec = mesh_of(kind, shape=(4, 2), names=("d", "e")), P(("d", "e"))
        self.assertEqual(self.run_sharded(norm, (X, SCALE), (spec, P()), mesh), (2, {}))

    @parameterized.product(style=["explicit", "shard_map", "auto"], target=["cpu", "h100"])
    def test_sharded_classes_need_one_small_gather(self, style, target):
        mesh = mesh_of(AxisType.Auto if "auto" in style else AxisType.Explicit, target)
        specs = P(None, "d"), P()

        def loss(x, labels, **options):
            return pr.cross_entropy(x, labels, label_smoothing=0.1, **options)

        fn = loss
        if style == "shard_map":
            fn = jax.shard_map(
                lambda *a: loss(*a, axis_name="d"), mesh=mesh, in_specs=specs, out_specs=P()
            )
        counts = self.run_sharded(
            train(fn), (G[:, 0], X, LABELS), (P(), *specs), mesh, target, train(loss)
        )
        self.assertEqual(counts, (2, {"all-gather": 1}))

    def test_a_kernel_with_atomics_runs_on_an_auto_mesh(self):
        flags, mesh = jax.ShapeDtypeStruct((8, 4_000_000), bool), mesh_of(AxisType.Auto, "h100")
        with pr.use_backend("mosaic"):
            counts = self.run_sharded(lambda x: pr.any(x, -1), [flags], [P("d")], mesh, "h100")
        self.assertEqual(counts, (1, {}))

    @parameterized.parameters("llvm", "xla")
    def test_a_reduced_weight_gets_an_unreduced_gradient(self, backend):
        gradient = jax.jit(jax.grad(lambda scale, x: (norm(x, scale) * x).sum()))
        with jax.set_mesh(mesh_of(AxisType.Explicit)), pr.use_backend(backend):
            scale = jax.device_put(SCALE, P(None, reduced={"d"}))
            partial = gradient(scale, jax.device_put(X, P("d")))
            self.assertEqual(partial.sharding.spec.unreduced, {"d"})
            total = jax.reshard(partial, P())
        assert_close(total, gradient(SCALE, X), atol=1e-5)

    def test_axis_name_needs_checked_types(self):
        options = dict(mesh=mesh_of(AxisType.Auto), in_specs=P("d"), out_specs=P(), check_vma=False)
        with self.assertRaisesRegex(ValueError, "check_vma=True"):
            jax.shard_map(lambda x: pr.logsumexp(x, axis_name="d"), **options)(X)

    def test_axis_name_with_weights_and_a_second_mesh_axis(self):
        def fn(x, scale, name=None):
            fused = pr.fuse(lambda x: x * SCALE + jnp.argmax(x) / 64, axis_name=name)
            y = pr.softmax(fused(pr.layer_norm(x, scale, axis_name=name)), axis_name=name)
            return y + pr.logsumexp(x, -1, keepdims=True, axis_name=name)

        mesh, rows = mesh_of(AxisType.Explicit, shape=(2, 4), names=("d", "e")), P("d", "e")
        sharded = jax.shard_map(
            lambda *a: fn(*a, "e"), mesh=mesh, in_specs=(rows, P("e")), out_specs=rows
        )
        self.run_sharded(
            train(sharded), (G, X, SCALE), (rows, rows, P("e")), mesh, reference=train(fn)
        )

    def test_several_sharded_axes_of_one_row(self):
        mesh = mesh_of(AxisType.Explicit, shape=(2, 4), names=("d", "e"))
        self.run_sharded(
            lambda x: (pr.argmax(x), pr.var(x), pr.any(x > 3), pr.prod(x / 99 + 1, 0)),
            (X,),
            (P("d", "e"),),
            mesh,
        )

    def test_vmap_closures_and_explain_on_a_mesh(self):
        def fn(x, scale):
            return jax.vmap(pr.fuse(lambda row: row * scale / jnp.sum(row * row)))(x)

        mesh, specs = mesh_of(AxisType.Explicit), (P("d"), P())
        inside = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("d"))
        for sharded in (fn, inside):
            self.run_sharded(
                train(sharded), (G, X, SCALE), (P("d"), *specs), mesh, reference=train(fn)
            )
            with jax.set_mesh(mesh):
                (record,) = pr.explain(sharded, jax.device_put(X, P("d")), SCALE)
            self.assertEqual((record.backend, record.shape), ("llvm", (2, 64)))
        argmax = jax.shard_map(
            lambda x: pr.argmax(x, -1), mesh=mesh, in_specs=P("d"), out_specs=P("d")
        )
        self.run_sharded(argmax, (X,), specs[:1], mesh, reference=lambda x: x.argmax(-1))

    def test_two_processes_agree_with_one(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        command = [sys.executable, "-m", "tests.primitive.two_processes", port]
        workers = [
            subprocess.Popen(
                [*command, rank],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in "01"
        ]
        for worker in workers:
            self.addCleanup(worker.kill)
        for worker in workers:
            output = worker.communicate(timeout=180)[0]
            self.assertEqual(worker.returncode, 0, output)
            self.assertIn("agrees on 4 devices", output)
