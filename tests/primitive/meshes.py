"""Meshes for tests, and what a compiled program does on them."""

import math
import re

import jax
import numpy as np

from tests.helpers import require_toolchain
from tools.ptx import offline


def mesh_of(kind, target="cpu", shape=(8,), names=("d",)):
    if target != "cpu":
        require_toolchain()
    devices = jax.devices() if target == "cpu" else offline.devices(target, 8)
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    grid = np.reshape(devices[: math.prod(shape)], shape)
    return jax.sharding.Mesh(grid, names, axis_types=kinds)


def train(fn):
    def step(g, *args):
        y, pull = jax.vjp(fn, *args)
        return y, [d for d in pull(g) if d.dtype != jax.dtypes.float0]

    return step


def kernels_in(compiled):
    return len(re.findall('custom_call_target="(?:pallas_reduce_|mosaic_gpu)', compiled.as_text()))


def collectives_in(compiled):
    """The kind of each, and the bytes that it returns."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    found = []
    for types, kind in re.findall(rf"= (.*?) ({kinds})(?:-done)?\(", compiled.as_text()):
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\w*\[([\d,]*)\]", types)
        bits = (int(n or 8) * math.prod(map(int, re.findall(r"\d+", dims))) for n, dims in arrays)
        found.append((kind, sum(bits) // 8))
    return found
