"""What a call is lowered for."""

from __future__ import annotations

import dataclasses

from pallas_reduce._src.ir.graph import Output
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan.hardware import Gpu


@dataclasses.dataclass(frozen=True)
class Target:
    """A device, and what the program around the call means for it.

    Attributes:
      is_partitioned: whether XLA will split the call over devices.
      mesh_obstacle: why no kernel can run on the shares of that split.
      doubt: why the GPU is not known for sure.
      obstacle: why code that is fixed to the default GPU while lowering would abort the process.
      refusal: such an obstacle that only this process may have, so that it must not fall back.
      donated: the inputs whose memory a result should take.
      aligned: the inputs and outputs that a GPU kernel may use even if they are slices. They are
        sure to start on a 256-byte boundary, and no such output lies where an input does.
      reads_slices: whether XLA is likely to hand the kernel an input as a slice.
    """

    platform: str
    device: str
    gpu: Gpu | None = None
    is_partitioned: bool = False
    mesh_obstacle: str | None = None
    is_export: bool = False
    doubt: str | None = None
    obstacle: str | None = None
    refusal: str | None = None
    donated: frozenset[Node] = frozenset()
    aligned: frozenset[Node | Output] = frozenset()
    reads_slices: bool = False
