"""On an Auto mesh the persistent cache hits in a new process, and never serves a stale kernel."""

import json
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
from absl.testing import parameterized
from jax.sharding import AxisType

import pallas_reduce as pr
from pallas_reduce._src.backends.llvm.runtime import launch
from pallas_reduce._src.plan import hardware
from pallas_reduce._src.primitive.meshes import auto_keys
from tests.helpers import ROOT, normal, python
from tests.primitive.meshes import mesh_of

# For each factor it prints a result, the kernels, and whether the cache hit.
_WITH_A_CACHE = """
import sys, jax, numpy as np, pallas_reduce as pr
jax.config.update("jax_num_cpu_devices", 4)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
x = jax.device_put(np.ones((8, 64), "f4"), rows)
for factor in map(int, sys.argv[1:]):
    events.clear()
    compiled = jax.jit(pr.fuse(lambda row: row / row.sum() * factor)).lower(x).compile()
    kernels = compiled.as_text().count('custom_call_target="pallas_reduce_')
    print(np.asarray(compiled(x)).sum(), kernels, "cache_hits" in events)
"""
ROW = normal(0, 64)


def key(row=ROW, factor=2, backend="auto", donated=()):
    rows = jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("d"))

    # Other constant rows are operands, which JAX's own key covers.
    @jax.custom_jvp
    def scaled(x):
        return x * factor

    scaled.defjvp(lambda primals, tangents: (scaled(*primals), tangents[0] * row))
    fused = pr.fuse(lambda x: scaled(x) / x.sum())
    with pr.use_backend(backend):
        jitted = jax.jit(lambda x: jax.jvp(fused, [x], [x])[1], donate_argnums=donated)
        text = jitted.lower(jax.ShapeDtypeStruct((8, 64), "float32", sharding=rows)).as_text()
    found = re.findall(r'@row_map_on_auto_mesh.*backend_config = "(\w+)"', text)
    assert found
    return tuple(found)


class KeysTest(parameterized.TestCase):
    def folder(self):
        return pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def test_a_new_process_hits_unless_a_constant_has_changed(self):
        settings = dict(
            JAX_COMPILATION_CACHE_DIR=str(self.folder()),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        self.assertEqual(python("-c", _WITH_A_CACHE, 2, **settings), "16.0 1 False\n")
        second = python("-c", _WITH_A_CACHE, 2, 3, **settings)
        self.assertEqual(second.splitlines(), ["16.0 1 True", "24.0 1 False"])

    def test_all_that_shapes_a_kernel_changes_the_key(self):
        keys = [key(), key(factor=3), key(row=ROW + 1), key(backend="llvm"), key(donated=0)]
        self.assertEqual(key(), keys[0])
        tuning = json.loads((ROOT / "tests/data/tuning_version_1.json").read_text())
        tuning["entries"][1]["device"] = hardware.processor()
        path = self.folder() / "tuning.json"
        path.write_text(json.dumps(tuning))
        for change in (
            mock.patch.dict(os.environ, PALLAS_REDUCE_TUNING=str(path)),
            mock.patch.object(auto_keys, "source_hash", lambda: "another release"),
            mock.patch("llvmlite.__version__", "another release"),
            mock.patch.object(launch, "cores", lambda: 999),
            jax.enable_x64(True),
        ):
            with change:
                keys.append(key())
        self.assertCountEqual(keys, set(keys))
