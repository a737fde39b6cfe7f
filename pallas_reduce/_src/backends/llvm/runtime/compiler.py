"""From a kernel to LLVM IR, and from IR to machine code in this process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import platform
from collections.abc import Iterator, Sequence

import llvmlite
from llvmlite import binding, ir

from pallas_reduce._src.backends.llvm import host
from pallas_reduce._src.backends.llvm.emitter import avx512
from pallas_reduce._src.backends.llvm.emitter.chunk import define_chunk
from pallas_reduce._src.backends.llvm.emitter.vectors import Builder, Value
from pallas_reduce._src.backends.llvm.kernel import CpuKernel
from pallas_reduce._src.backends.llvm.runtime import handler, packing, residency

_serial = itertools.count()
# The functions that hold a kernel's loops.
# Saved executables hold code with these names.
_CHUNKS = _ORDINARY, _NON_TEMPORAL = "chunk", "bypassing_chunk"


def description() -> tuple[str, ...]:
    """The compiler, and the processor that it compiles for."""
    return llvmlite.__version__, *host.processor()


def check_host() -> None:
    """Raises if this process cannot run generated code."""
    if platform.system() not in ("Linux", "Darwin"):
        raise RuntimeError(f"{platform.system()} is not supported")
    needed = {"+avx2", "+fma", "+f16c"} <= set(host.processor()[1].split(","))
    if not needed and platform.machine() not in ("aarch64", "arm64"):
        raise RuntimeError("the processor has neither AVX2 nor NEON")
    binding.check_jit_execution()


def target_machine(
    triple: str | None = None, cpu: str = "", features: str = ""
) -> binding.TargetMachine:
    if triple is None:
        triple = binding.get_process_triple()
        (cpu, features) = host.processor()
    # LLVM would otherwise prefer half of an AVX-512 register.
    if "x86" in triple:
        features += ",-prefer-256-bit"
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features.lstrip(","), jit=True)


def build(kernel: CpuKernel) -> ir.Module:
    module = ir.Module()
    ordinary = define_chunk(module, kernel.with_ordinary_stores(), _ORDINARY)

    def choose(b: Builder, buffers: Sequence[Value]) -> Value:
        if not any(kernel.non_temporal_bytes):
            return ordinary
        non_temporal = define_chunk(module, kernel, _NON_TEMPORAL)
        return b.select(residency.suits_non_temporal(b, kernel, buffers), non_temporal, ordinary)

    # Beside the kernel's own arrays, there are the sizes and the scratch memory.
    handler.define_handler(
        module, choose, len(kernel.problem.operands) + 1, len(kernel.written) + 1
    )
    return module


@contextlib.contextmanager
def _without_loop_idioms(module: binding.ModuleRef) -> Iterator[None]:
    """Keeps LLVM from searching a kernel's loops for idioms, of which they have none.

    LLVM 22 looks for a CRC by following every path through a loop's body, and the rounds of
    threefry have exponentially many. Its option against that would hold for the whole process.
    But it skips a function that is named for an idiom, so the chunks borrow such names meanwhile.
    """
    idioms = dict(zip(_CHUNKS, ("strlen", "wcslen"), strict=True))
    chunks = {f.name: f for f in module.functions if f.name in idioms}
    for name, function in chunks.items():
        function.name = idioms[name]
    yield
    # A pass may have replaced a function, so they are looked up anew.
    names = {idioms[name]: name for name in chunks}
    for function in module.functions:
        function.name = names.get(function.name, function.name)


def optimized(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    # In a context of its own, since LLVM keeps types and constants for as long as that lives.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    with _without_loop_idioms(module):
        manager.run(module, passes)
    # llvmlite never frees a pass manager, which holds 50 KB: a base class hides the method for it.
    with contextlib.suppress(AttributeError):
        binding.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
    return module


@functools.cache
def _engine() -> tuple[binding.ExecutionEngine, binding.TargetMachine]:
    """One engine holds all code. An engine and a target machine take about 1 MB."""
    machine = target_machine()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine), machine


def load(text: str) -> int:
    """Compiles a module, and returns the address of its handler. It is not safe for threads.

    The code stays for good, since a late worker thread may outlive any call.
    """
    # A saved executable may come from another processor, and LLVM would end the process.
    for instruction, feature in avx512.FEATURES.items():
        if instruction in text and f"+{feature}" not in host.processor()[1].split(","):
            raise ValueError(f"it was compiled for {feature}, which this processor lacks")
    engine, machine = _engine()
    module = optimized(text, machine)
    symbol = f"pallas_reduce_{next(_serial)}"
    module.get_function(handler.NAME).name = symbol
    code = packing.with_constants_as_code(machine.emit_object(module))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol)
