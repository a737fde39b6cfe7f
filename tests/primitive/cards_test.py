"""Kernels are written only for a card that is known, since a wrong guess aborts the process."""

import types
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src import compat
from pallas_reduce._src.compat import modules
from pallas_reduce._src.plan.hardware import KIB
from pallas_reduce._src.primitive import cards
from tests.helpers import python, require_toolchain
from tools.ptx import offline

X = jax.ShapeDtypeStruct((64, 4096), jnp.bfloat16)
KERNEL = "mosaic_gpu|triton"

# A process compiles for one architecture only, and a failure here would end it.
_FOR_AN_A100 = """
import jax, numpy as np, pallas_reduce as pr
from tools.ptx import offline
mesh = jax.sharding.Mesh(np.array(offline.devices("a100")), ("gpu",))
x = jax.ShapeDtypeStruct((64, 4096), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P()))
exported = jax.export.export(jax.jit(pr.softmax), platforms=["cuda"])(x.update(sharding=None))
print("mosaic_gpu" in offline.compile_for(exported.call, x, gpu="a100").as_text())
print("mosaic_gpu" in offline.compile_lowered(jax.jit(pr.softmax).lower(x)).as_text())
print("mosaic_gpu" in offline.compile_for(pr.center, x, gpu="a100").as_text())
try:
    with pr.use_backend("mosaic"):
        jax.jit(pr.softmax).lower(x)
except ValueError as error:
    print(error)
"""


def device(kind, capability, cores=132, **more):
    return types.SimpleNamespace(
        device_kind=kind, compute_capability=capability, core_count=cores, **more
    )


H100, A100 = device("NVIDIA H100 80GB HBM3", "9.0"), device("NVIDIA A100-SXM4-80GB", "8.0", 108)
CPU = types.SimpleNamespace(device_kind="cpu")


def card(default, local, kind=None):
    with mock.patch.object(compat, "default_device", return_value=default):
        return cards.find_card(kind, local)


class LoweringTest(parameterized.TestCase):
    def setUp(self):
        require_toolchain()

    def test_auto_exports_no_kernel_even_from_a_gpu(self):
        export = jax.export.export(jax.jit(lambda x: pr.softmax(x)), platforms=["cuda"])
        with jax.default_device(offline.devices()[0]), warnings.catch_warnings(action="error"):
            self.assertNotRegex(export(X).mlir_module(), KERNEL)

    def test_a_named_export_says_what_it_is_tied_to(self):
        export = jax.export.export(jax.jit(lambda x: pr.softmax(x)), platforms=["cuda"])
        with pr.use_backend("mosaic"), self.assertWarnsRegex(UserWarning, "tied to sm_90"):
            self.assertIn("@mosaic_gpu", export(X).mlir_module())

    def test_auto_takes_xla_where_nothing_names_the_card(self):
        lowered = jax.jit(lambda x: pr.softmax(x)).trace(X).lower(lowering_platforms=("cuda",))
        self.assertNotRegex(lowered.as_text(), KERNEL)

    def test_an_a100_gets_no_code_for_hopper(self):
        *has_kernels, refusal = python("-c", _FOR_AN_A100).splitlines()
        self.assertEqual(has_kernels, ["False", "False", "True"])
        self.assertRegex(refusal, "sm_90.*a100.*jax.default_device")

    @parameterized.parameters(8, 9)
    def test_mosaic_serves_eight_local_gpus(self, count):
        devices = offline.devices("h100", count)
        x = X.update(sharding=jax.NamedSharding(jax.sharding.Mesh(devices[-1:], "d"), jax.P()))
        with jax.default_device(devices[0]):
            text = jax.jit(lambda x: pr.softmax(x)).lower(x).as_text()
            self.assertEqual("mosaic_gpu" in text, count == 8)
            if count == 9:
                self.assertNotRegex(text, KERNEL)
                with pr.use_backend("mosaic"), self.assertRaisesRegex(ValueError, "9 GPUs"):
                    jax.jit(lambda x: pr.softmax(x)).lower(x)

    @parameterized.parameters("auto", "mosaic")
    def test_a_ninth_ordinal_is_an_error_and_no_quiet_fallback(self, backend):
        def lowered(ordinal):
            own = [device("NVIDIA H100", "9.0", local_hardware_id=ordinal)]
            with mock.patch.object(modules, "local_gpus", return_value=own):
                return offline.lower_for(lambda x: pr.softmax(x), X).as_text()

        with pr.use_backend(backend):
            self.assertIn("mosaic_gpu", lowered(7))
            with self.assertRaisesRegex(ValueError, "softmax: .*ordinal 8.*CUDA_VISIBLE_DEVICES"):
                lowered(8)
        with pr.use_backend("xla"):
            self.assertNotRegex(lowered(8), KERNEL)


class CardTest(parameterized.TestCase):
    @parameterized.parameters(
        (H100, [H100], None, True),
        (A100, [A100, A100], None, True),
        (CPU, [H100], None, True),  # Mosaic assumes Hopper.
        (CPU, [A100], None, False),
        (CPU, [], None, False),
        (CPU, [], "NVIDIA GH9000", False),
        (H100, [H100, A100], None, False),
        (H100, [H100, A100], H100.device_kind, True),
        (H100, [H100, A100], A100.device_kind, False),
        (A100, [H100, A100], H100.device_kind, False),
    )
    def test_when_it_is_known(self, default, local, kind, is_known):
        self.assertEqual(card(default, local, kind).doubt is None, is_known)

    @parameterized.parameters(
        (device("NVIDIA B300", "10.3", 160, shared_memory_per_block_optin=227 * KIB), 227, 8),
        (device("NVIDIA RTX 5090", "12.0", 170, shared_memory_per_block_optin=99 * KIB), 99, 1),
        (device("NVIDIA H100 MIG", "9.0", 16, shared_memory_per_block_optin=200 * KIB), 200, 1),
        (device("NVIDIA Next", "13.0"), 99, 1),
    )
    def test_limits_come_from_the_device(self, found, shared_kib, cluster):
        gpu = card(found, [found]).gpu
        self.assertEqual(
            (gpu.multiprocessors, gpu.shared_bytes, gpu.cluster),
            (found.core_count, shared_kib * KIB, cluster),
        )
