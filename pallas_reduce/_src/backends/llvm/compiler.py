"""Compiling kernels in this process, and registering them as FFI targets."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import platform
import threading
from typing import Any

import jax
from llvmlite import binding, ir

from pallas_reduce._src.backends.llvm import handler
from pallas_reduce._src.backends.llvm.kernel import Kernel, define_chunk

_LOCK = threading.Lock()
# By kernel key. XLA never lets go of a target, so the machine code stays for good.
TARGETS: dict[Any, tuple[str, Any]] = {}


@functools.cache
def _host() -> tuple[str, str]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def target_machine(triple: str | None = None, cpu: str = "", features: str = "") -> Any:
    if triple is None:
        triple, (cpu, features) = binding.get_process_triple(), _host()
    # LLVM would otherwise prefer half of an AVX-512 register.
    features += ",-prefer-256-bit" * ("x86" in triple)
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features.lstrip(","), jit=True)


def build(kernel: Kernel) -> Any:
    module = ir.Module()
    operands, results = len(kernel.problem.operands) + 1, len(kernel.problem.results) + 1
    handler.define_handler(module, define_chunk(module, kernel), operands, results)
    return module


def optimized(text: str, machine: Any) -> Any:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _register(module: Any) -> tuple[str, Any]:
    """The name depends on the code alone, so JAX's persistent cache finds it in a new process."""
    text, machine = str(module), target_machine()
    name = f"pallas_reduce_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    for known in TARGETS.values():
        if known[0] == name:
            return known
    engine = binding.create_mcjit_compiler(optimized(text, machine), machine)
    engine.finalize_object()
    address = ctypes.c_void_p(engine.get_function_address(handler.NAME))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
    return name, engine


def compiled(kernel: Kernel) -> tuple[str, Any]:
    """The kernel's FFI target, and the engine that owns its code."""
    with _LOCK:
        if kernel.key not in TARGETS:
            TARGETS[kernel.key] = _register(build(kernel))
        return TARGETS[kernel.key]


def check_host() -> None:
    """Raises if this process cannot run generated code, by registering a handler with no work."""
    if platform.system() not in ("Linux", "Darwin"):
        raise RuntimeError(f"{platform.system()} is not supported")
    needed = {"+avx2", "+fma", "+f16c"} <= set(_host()[1].split(","))
    if not needed and platform.machine() not in ("aarch64", "arm64"):
        raise RuntimeError("the processor has neither AVX2 nor NEON")
    binding.check_jit_execution()
    jax.devices("cpu")  # Until the device has started, XLA only queues registrations.
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), ir.IntType(64), ir.IntType(64)])
    idle = ir.Function(module, signature, "chunk")
    ir.IRBuilder(idle.append_basic_block()).ret_void()
    handler.define_handler(module, idle, 1, 0)
    with _LOCK:
        TARGETS["idle"] = _register(module)
