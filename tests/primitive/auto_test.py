"""Kernels on Auto meshes, however the shardings are given, and XLA wherever they are not safe."""

import contextlib
import functools
import itertools
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P
from jax.experimental import serialize_executable
from jax.sharding import AxisType, Mesh

import pallas_reduce as pr
from pallas_reduce._src.primitive.meshes import auto
from tests.compat.faults import GONE, planted, takes_other_arguments
from tests.helpers import LONG, assert_close, normal
from tests.primitive.meshes import collectives_in, kernels_in, mesh_of, train

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
G, X, SCALE = normal(0, 12, 12, 48), normal(1, 12, 12, 48), normal(2, 48)
NAMES = "a", "b", "c"


def norm(x, scale):
    return pr.layer_norm(x, scale)


def step():
    """A new function each time, so that no test meets another's cached lowering."""
    return train(norm)


@functools.cache
def expected():
    with pr.use_backend("xla"):
        return jax.device_get(jax.jit(step())(G, X, SCALE))


def placed(mesh, rows, weight=None):
    specs = rows, rows, weight or P()
    return jax.device_put([G, X, SCALE], [jax.NamedSharding(mesh, spec) for spec in specs])


def drawn_spec(rng, names, rank=3):
    """Each axis cuts a random dimension, or none."""
    dims = {name: rng.integers(rank + 1) for name in rng.permutation(names).tolist()}
    return [tuple(name for name in dims if dims[name] == d) or None for d in range(rank)]


class AutoMeshTest(parameterized.TestCase):
    def run_step(self, jitted, args):
        compiled = jitted.lower(*args).compile()
        assert_close(compiled(*args), expected(), atol=2e-5)
        return compiled

    @parameterized.parameters("set_mesh", "with mesh", "arguments", "in_shardings", "out_shardings")
    def test_any_way_to_shard_rows_gives_kernels(self, way):
        mesh = mesh_of(AUTO, shape=(4,))
        rows, whole = (jax.NamedSharding(mesh, spec) for spec in (P("d"), P()))
        options = {
            "in_shardings": dict(in_shardings=(rows, rows, whole)),
            "out_shardings": dict(out_shardings=(rows, [rows, whole])),
        }.get(way, {})
        args = [G, X, SCALE] if options else placed(mesh, P("d"))
        contexts = {"set_mesh": lambda: jax.set_mesh(mesh), "with mesh": lambda: mesh}
        with contexts.get(way, contextlib.nullcontext)():
            compiled = self.run_step(jax.jit(step(), **options), args)
        self.assertEqual(kernels_in(compiled), 2)
        self.assertEqual(collectives_in(compiled), [("all-reduce", SCALE.nbytes)])

    def test_an_eager_call_keeps_its_sharding(self):
        _, x, scale = placed(mesh_of(AUTO, shape=(4,)), P("d"))
        y = norm(x, scale)
        assert_close(y, expected()[0])
        self.assertTrue(y.sharding.is_equivalent_to(x.sharding, 3))

    @parameterized.parameters(range(LONG or 4))
    def test_any_layout_on_shuffled_devices(self, seed):
        rng = np.random.default_rng(seed)
        mesh = Mesh(rng.permutation(jax.devices()).reshape(2, 3, 2), NAMES)
        spec = drawn_spec(rng, NAMES)
        compiled = self.run_step(jax.jit(step()), placed(mesh, P(*spec), P(spec[2])))
        self.assertGreaterEqual(kernels_in(compiled), 2)

    @parameterized.parameters(
        [P("a", "b")], [P(("a", "c"), "b")], [P("a", None, "c")], [P("b", "c", "a")]
    )
    def test_explicit_axes_beside_auto_ones(self, spec):
        mesh = mesh_of((EXPLICIT, AUTO, AUTO), shape=(2, 3, 2), names=NAMES)
        with jax.set_mesh(mesh):
            compiled = self.run_step(jax.jit(step()), placed(mesh, spec, P(*spec[2:])))
        # A cut row takes two kernels each way.
        self.assertEqual(kernels_in(compiled), 4 if len(spec) == 3 else 2)

    # Inside `shard_map`, XLA numbers the other devices in its own way. A collective of ours over
    # only some of them would join the wrong ones.
    @parameterized.parameters(
        ("b", [("a", "c"), None, None], 2),
        ("b", [None, "a", None], 1),
        ("a", ["c", None, "b"], 0),
        ("c", [None, "b", "a"], 0),
        *(
            (name, drawn_spec(np.random.default_rng(i), sorted({*NAMES} - {name})), None)
            for i, name in zip(range(LONG), itertools.cycle(NAMES))
        ),
    )
    def test_manual_axes_beside_auto_ones(self, manual, spec, kernels):
        mesh = mesh_of(AUTO, shape=(2, 3, 2), names=NAMES)

        @jax.shard_map(in_specs=(P(manual), P()), out_specs=P(manual), axis_names={manual})
        def inside(x, scale):
            pin = functools.partial(jax.lax.with_sharding_constraint, shardings=P(*spec))
            return pin(norm(pin(x), scale))

        with jax.set_mesh(mesh):
            compiled = self.run_step(jax.jit(train(inside)), placed(mesh, P(manual)))
        if kernels is not None:
            self.assertEqual(kernels_in(compiled), kernels)

    def test_uneven_shards_go_to_xla_unless_a_back_end_is_named(self):
        _, x, scale = placed(mesh_of(AUTO, shape=(4,)), P(None, "d"))
        for backend, kernels in (("auto", 0), ("llvm", 1)):
            with pr.use_backend(backend):
                compiled = jax.jit(lambda x, s: norm(x[:, :-1], s)).lower(x, scale).compile()
            assert_close(compiled(x, scale), expected()[0][:, :-1])
            self.assertEqual(kernels_in(compiled), kernels)

    def test_an_export_is_plain_xla(self):
        args = placed(mesh_of(AUTO, shape=(4,)), P("d"))
        exported = jax.export.export(jax.jit(step()))(*args)
        self.assertNotRegex(exported.mlir_module(), "custom_call @(row_map|pallas_reduce)")
        loaded = jax.export.deserialize(exported.serialize())
        assert_close(jax.jit(loaded.call)(*args), expected(), atol=2e-5)

    @parameterized.parameters(GONE, takes_other_arguments)
    def test_a_changed_private_name_means_xla_and_a_reason(self, fault):
        args = placed(mesh_of(AUTO, shape=(4,)), P("d"))
        with planted("jax._src.interpreters.mlir.build_mlir_module_helper", fault):
            self.assertEqual(kernels_in(self.run_step(jax.jit(step()), args)), 0)
            record, _ = pr.explain(step(), *args)
            with pr.use_backend("llvm"), self.assertRaisesRegex(ValueError, "a private name"):
                jax.jit(step()).lower(*args)
        self.assertEqual(record.backend, "xla")
        self.assertIn("has changed a private name", record.reason)

    def test_a_fault_while_partitioning_means_xla_and_a_warning(self):
        args = placed(mesh_of(AUTO, shape=(3,)), P("d"))
        with (
            mock.patch.object(auto, "_kernels", side_effect=KeyError("broken")),
            self.assertWarnsRegex(RuntimeWarning, "layer_norm runs on XLA.*broken"),
        ):
            self.assertEqual(kernels_in(self.run_step(jax.jit(step()), args)), 0)

    def test_a_saved_executable_keeps_its_kernels(self):
        mesh = mesh_of(AUTO, shape=(4,))
        args = placed(mesh, P("d"))
        compiled = jax.jit(step()).lower(*args).compile()
        saved = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
        loaded = serialize_executable.deserialize_and_load(
            *saved, execution_devices=list(mesh.devices.flat)
        )
        self.assertGreater(kernels_in(loaded), 0)
        assert_close(loaded(*args), expected(), atol=2e-5)

    def test_a_module_that_outlives_its_lowering_says_what_to_do(self):
        lowered = jax.jit(step()).lower(*placed(mesh_of(AUTO, shape=(6,)), P("d")))
        with (
            mock.patch.object(auto, "_jobs", {}),
            self.assertRaisesRegex(jax.errors.JaxRuntimeError, "Keep it until .* jax.export"),
        ):
            lowered.compile()

    def test_64_bits_hold_after_their_block_has_ended(self):
        rows = jax.NamedSharding(mesh_of(AUTO, shape=(4,)), P("d"))
        with jax.enable_x64(True):
            x = jax.device_put(X.astype("f8") * 1e-9 + 1, rows)
            lowered = jax.jit(lambda x: pr.center(x)).lower(x)
        compiled = lowered.compile()
        with jax.enable_x64(True):
            assert_close(compiled(x) * 1e9, X - jnp.mean(X, -1, keepdims=True), atol=1e-5)
        self.assertEqual(kernels_in(compiled), 1)
