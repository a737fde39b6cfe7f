"""Running whole JAX programs on the CPU, with each GPU kernel compiled and its PTX emulated."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
from unittest import mock

import jax
import numpy as np

import pallas_reduce as pr
from pallas_reduce._src import compat, dtypes
from pallas_reduce._src.backends import choice
from pallas_reduce._src.backends.mosaic import launch as mosaic_launch
from pallas_reduce._src.backends.mosaic.buffers import result_buffers
from pallas_reduce._src.backends.triton import kernel as triton_kernel
from pallas_reduce._src.plan.hardware import GPUS
from pallas_reduce._src.plan.schedules import Finish, Kernel
from pallas_reduce._src.primitive import lowering
from tests.ptx import emulator, offline
from tests.ptx.memory import Buffer

# Keeps emulated executables apart from the others in jit's caches.
_emulating = jax.make_user_context(default_value=None)
_serial = itertools.count()
_launches = {}
_recorders = []
_REAL_LAUNCH, _REAL_TRITON_LAUNCH = mosaic_launch.launch, triton_kernel.launch


@dataclasses.dataclass(frozen=True)
class Run:
    kernel: Kernel
    launch: emulator.Launch
    buffers: list[Buffer]
    counts: emulator.Counts

    @property
    def name(self):
        return self.kernel.problem.graph.name


def _compile(compiler, kernel, gpu):
    """Under a new name, as the plugin dumps a kernel only once, and outside any trace."""
    problem = kernel.problem
    graph = dataclasses.replace(problem.graph, name=f"{problem.graph.name}_{next(_serial)}")
    renamed = dataclasses.replace(kernel, problem=dataclasses.replace(problem, graph=graph))
    operands = list(map(jax.ShapeDtypeStruct, problem.operands, (x.dtype for x in graph.inputs)))
    totals = result_buffers(kernel) if kernel.finish is Finish.ATOMIC else []

    def work():
        with jax.enable_x64(any(x.dtype.itemsize == 8 for x in operands + result_buffers(kernel))):
            return compiler(functools.partial(_REAL_LAUNCH, renamed), operands, totals, gpu=gpu)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def compile_kernel(kernel, gpu="h100"):
    if (kernel, gpu) not in _launches:
        ptx, blocks = _compile(offline.ptx_of, kernel, gpu), kernel.grid * kernel.cluster
        launch = emulator.Launch(
            ptx, blocks, kernel.block_threads, kernel.cluster, kernel.shared_bytes
        )
        _launches[kernel, gpu] = launch
    return _launches[kernel, gpu]


def report_kernel(kernel, gpu="h100"):
    return _compile(offline.report_of, kernel, gpu)


def device_bytes(x):
    """As XLA keeps an array on a GPU: 4-bit values are two to a byte, the first one lowest."""
    data = np.ascontiguousarray(x).reshape(-1).view("u1")
    return data[::2] & 15 | data[1::2] << 4 if dtypes.bits(x.dtype) == 4 else data


def blank(shape, dtype, role):
    return Buffer(np.zeros(math.prod(shape) * dtypes.bits(dtype) // 8, "u1"), role)


def _emulated_launch(kernel, operands, totals=()):
    launch, types = compile_kernel(kernel), result_buffers(kernel)
    return _emulate(kernel, launch, types, operands, totals, kernel.problem.in_place)


@functools.cache
def compile_triton(kernel):
    problem = kernel.problem
    types = (x.dtype for x in problem.graph.inputs)
    operands = list(map(jax.ShapeDtypeStruct, problem.operands, types))

    def work():
        with (
            jax.enable_x64(any(x.dtype.itemsize == 8 for x in problem.graph.nodes + operands)),
            compat.without_triton_notice(),
        ):
            return offline.triton_launch(functools.partial(_REAL_TRITON_LAUNCH, kernel), operands)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _emulated_triton_launch(kernel, operands):
    return _emulate(kernel, compile_triton(kernel), kernel.results, operands, (), {})


def _emulate(kernel, launch, types, operands, totals, in_place):
    def words(x):  # The callback's thread does not inherit 64-bit mode.
        return x.reshape(-1).view("uint32") if x.dtype.itemsize == 8 else x

    def callback(*arrays):
        roles = ["both" if i in in_place else "input" for i in range(len(operands))]
        given = zip(arrays, roles + ["total"] * len(totals), strict=True)
        buffers = [Buffer(device_bytes(np.array(x)), role) for x, role in given]
        buffers += [] if totals else [blank(t.shape, t.dtype, "output") for t in types]
        for i, j in in_place.items():
            buffers[len(operands) + j] = buffers[i]
        counts = emulator.run(launch, list(dict.fromkeys(buffers)))
        for runs in _recorders:
            runs.append(Run(kernel, launch, buffers, counts))
        results = zip(buffers[len(operands) :], passed, strict=True)
        return [buffer.data.view(t.dtype).reshape(t.shape) for buffer, t in results]

    passed = [jax.eval_shape(words, t) for t in types]
    results = jax.pure_callback(callback, passed, *map(words, [*operands, *totals]))
    return [y.view(t.dtype).reshape(t.shape) for y, t in zip(results, types, strict=True)]


@contextlib.contextmanager
def emulated(gpu="h100", adjust=None, backend="mosaic"):
    """Inside, calls run as emulated kernels. Yields the list of their runs.

    The plans are those for `gpu`, and `adjust` may change each kernel. The PTX is always an H100's.
    """
    find_target, plan_for_gpu, runs = lowering.find_target, choice.plan_for_gpu, []

    def as_gpu(*args):
        return dataclasses.replace(find_target(*args), platform="cuda", device=gpu, gpu=GPUS[gpu])

    def adjusted(*args):
        plan = plan_for_gpu(*args)
        return (
            dataclasses.replace(plan, kernels=tuple(map(adjust, plan.kernels))) if adjust else plan
        )

    _recorders.append(runs)
    try:
        with (
            _emulating((gpu, adjust)),
            pr.use_backend(backend),
            mock.patch.object(lowering, "find_target", as_gpu),
            mock.patch.object(choice, "plan_for_gpu", adjusted),
            mock.patch.object(mosaic_launch, "launch", _emulated_launch),
            mock.patch.object(triton_kernel, "launch", _emulated_triton_launch),
        ):
            yield runs
    finally:
        _recorders.pop()


def run_as_ptx(fn, *args, **options):
    """Returns `fn(*args)` and the kernels' runs, of which there must be at least one."""
    with emulated(**options) as runs:
        result = jax.device_get(jax.jit(fn)(*args))
    assert runs, "no kernel ran"
    return result, runs
