"""Memory accesses, shuffles and barriers of one GPU thread.

Pallas has no masked access, reads bool arrays as packed bits, and gives all warpgroups of a block
the same scratch for a reduction. So these are inline PTX, on raw addresses and 32-bit words.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from pallas_reduce._src.backends.mosaic.emitter import values
from pallas_reduce._src.backends.mosaic.emitter.values import TRUE, Value, constant, mlir_type, ptx
from pallas_reduce._src.ir.dtypes import BOOL, UINT32, UINT64

WIDEST = 16


@dataclasses.dataclass(frozen=True)
class Address:
    """A register and a constant, both in bytes. Shared memory has 32-bit addresses."""

    space: str
    base: Value
    offset: int = 0

    def __add__(self, distance: Value | int) -> Address:
        if isinstance(distance, Value) and distance.constant is None:
            moved = self.base + values.convert(distance, self.base.dtype)
            return dataclasses.replace(self, base=moved)
        offset = self.offset + (int(distance.constant) if isinstance(distance, Value) else distance)
        if offset >= 2**31:
            return Address(self.space, self.base + offset)
        return dataclasses.replace(self, offset=offset)


def global_address(ref: ir.Value, *, written: bool) -> Address:
    base = Value(UINT64, llvm.ptrtoint(mlir_type(UINT64), utils.memref_ptr(ref)))
    return Address("global" if written else "global.nc", base)


def shared_address(ref: ir.Value) -> Address:
    return Address("shared", Value(UINT32, llvm.ptrtoint(mlir_type(UINT32), utils.memref_ptr(ref))))


def in_peer(address: Address, rank: Value) -> Address:
    """The same place in the shared memory of another block of the cluster."""
    mapped = ptx("mapa.shared::cluster.u32 $0, $1, $2;", [address.base, rank], [UINT32], pure=True)
    return Address("shared::cluster", mapped[0], address.offset)


def thread_index() -> Value:
    return Value(UINT32, arith.index_cast(mlir_type(UINT32), gpu.thread_id(gpu.Dimension.x)))


def block_index() -> Value:
    return Value(UINT32, arith.index_cast(mlir_type(UINT32), gpu.block_id(gpu.Dimension.x)))


def _guarded(text: str, args: Sequence[Value], guard: Value) -> None:
    if guard.constant is None:
        ptx(f"@${len(args)} {text}", [*args, guard])
    elif guard.constant:
        ptx(text, args)


def _suffix(size: int) -> str:
    return f"v{size // 4}.b32" if size > 4 else "b32" if size == 4 else f"u{8 * size}"


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def load(address: Address, size: int, guard: Value = TRUE) -> list[Value]:
    """`size` aligned bytes as words, or zeros where `guard` is false."""
    if size > WIDEST:
        return [w for at in range(0, size, WIDEST) for w in load(address + at, WIDEST, guard)]
    count = max(size // 4, 1)
    zeros = [constant(0, UINT32)] * count
    types = [UINT32] * count
    text = (
        f"ld.{address.space}.{_suffix(size)} {_registers(0, count)}, [${count}+{address.offset}];"
    )
    if guard.constant is None:
        return ptx(f"@${count + 1} {text}", [address.base, guard, *zeros], types, tied=count)
    return ptx(text, [address.base], types) if guard.constant else zeros


def store(address: Address, size: int, words: Sequence[Value], guard: Value = TRUE) -> None:
    for at in range(0, size, WIDEST):
        chunk = words[at // 4 : at // 4 + 4]
        target = f"[$0+{address.offset + at}], {_registers(1, len(chunk))}"
        text = f"st.{address.space}.{_suffix(min(size, WIDEST))} {target};"
        _guarded(text, [address.base, *chunk], guard)


def copy_async(target: Address, source: Address, size: int, read: Value, guard: Value) -> None:
    """Starts to fill 4, 8 or 16 bytes of shared memory: `read` from `source`, and then zeros."""
    level = "cg" if size == WIDEST else "ca"
    text = f"cp.async.{level}.shared.global [$0+{target.offset}], [$1+{source.offset}], {size}"
    if read.equals(size):
        _guarded(f"{text};", [target.base, source.base], guard)
    else:
        _guarded(f"{text}, $2;", [target.base, source.base, read], guard)


def commit_copies() -> None:
    ptx("cp.async.commit_group;", [])


def wait_for_copies(pending: int) -> None:
    ptx(f"cp.async.wait_group {pending};", [])


def prefetch(address: Address, guard: Value) -> None:
    _guarded(f"prefetch.global.L2 [$0+{address.offset}];", [address.base], guard)


def atomic(address: Address, combine: str, x: Value, guard: Value) -> None:
    """Combines an integer into global memory. A bool is a 32-bit word there."""
    if x.dtype == BOOL:
        x = values.convert(x, UINT32)
        kind = "b"
    else:
        kind = "s" if x.dtype.kind == "i" and combine != "add" else "u"
    text = f"red.global.{combine}.{kind}{8 * x.dtype.itemsize} [$0+{address.offset}], $1;"
    _guarded(text, [address.base, x], guard)


def shuffle(word: Value, mode: str, lane: Value) -> Value:
    """Another lane's word: that of `lane` for "idx", or of this lane xor `lane` for "bfly"."""
    if word.constant is not None:
        return word
    return ptx(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", [word, lane], [UINT32])[0]


def funnel(low: Value, high: Value, bits: Value) -> Value:
    """The word that starts `bits % 32` bits into the pair."""
    return ptx("shf.r.wrap.b32 $0, $1, $2, $3;", [low, high, bits], [UINT32], pure=True)[0]


def mask_and_flip(word: Value, mask: int, flips: int) -> Value:
    """`(word & mask) ^ flips` as one instruction. With two constants, the compiler makes two."""
    if word.constant is not None:
        return (word & mask) ^ flips
    return ptx(f"lop3.b32 $0, $1, {mask}, {flips}, 0x6a;", [word], [UINT32], pure=True)[0]


def round_pair(low: Value, high: Value, name: str) -> Value:
    """Two float32 values as one word of "bf16" or "f16"."""
    return ptx(f"cvt.rn.{name}x2.f32 $0, $1, $2;", [high, low], [UINT32], pure=True)[0]


def round_four(elements: Sequence[Value], name: str) -> Value:
    """Four float32 values as one word of "e4m3" or "e5m2". What is too large saturates."""
    convert = f"cvt.rn.satfinite.{name}x2.f32"
    text = f"{{.reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}};}}"
    return ptx(text, elements, [UINT32], pure=True)[0]


def widen_pair(word: Value, name: str) -> Value:
    """The two lowest bytes of a word of "e4m3" or "e5m2", as one word of float16."""
    text = f"{{.reg .b16 a; cvt.u16.u32 a, $1; cvt.rn.f16x2.{name}x2 $0, a;}}"
    return ptx(text, [word], [UINT32], pure=True)[0]


def keep_apart(case: int) -> None:
    """Ends a branch. LLVM would merge the ends of like branches, and move each one's registers."""
    ptx(f"// case {case}", [])


def warp_barrier() -> None:
    ptx("bar.warp.sync 0xffffffff;", [])


def block_barrier() -> None:
    gpu.barrier()


def cluster_barrier() -> None:
    # Not `.aligned`, since LLVM does not know that it must keep a warp together for inline PTX.
    ptx("barrier.cluster.arrive.release;", [])
    ptx("barrier.cluster.wait.acquire;", [])


def create_mbarrier(address: Address, guard: Value) -> None:
    """Each of its phases ends with one arrival, and with the bytes that this one announces."""
    _guarded(f"mbarrier.init.shared::cta.b64 [$0+{address.offset}], 1;", [address.base], guard)


def publish_mbarriers() -> None:
    """The cluster may use them after `wait_for_cluster`. This waits for no earlier store."""
    ptx("fence.mbarrier_init.release.cluster;", [])
    ptx("barrier.cluster.arrive.relaxed;", [])


def wait_for_cluster() -> None:
    ptx("barrier.cluster.wait.acquire;", [])


def expect_bytes(mbarrier: Address, count: int, guard: Value) -> None:
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0+{mbarrier.offset}], {count};"
    _guarded(text, [mbarrier.base], guard)


def send(address: Address, word: Value, mbarrier: Address, guard: Value) -> None:
    """Starts a store to a block of the cluster. That block's mbarrier counts it once it is done."""
    name = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32"
    text = f"{name} [$0+{address.offset}], $1, [$2+{mbarrier.offset}];"
    _guarded(text, [address.base, word, mbarrier.base], guard)


def wait_for_phase(mbarrier: Address, parity: Value) -> None:
    """It acquires for the block alone, whose own memory was written. More would flush the L1."""
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 done, [$0+{mbarrier.offset}], $1;"
    ptx(f"{{.reg .pred done; AGAIN: {attempt} @!done bra AGAIN;}}", [mbarrier.base, parity])
