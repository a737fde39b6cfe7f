"""Runs a kernel's PTX on the CPU, with one NumPy lane per thread.

It raises `Fault` on a race, a misaligned or out-of-bounds access, a second writer, an unwritten
result, a block that exits while a peer may use its memory, and a deadlock. It raises `Unsupported`
when it reaches anything that it does not know. It has no TMA, no calls and no local memory.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from tools.ptx import arithmetic, matrices
from tools.ptx.barriers import Barriers
from tools.ptx.memory import WARP, Buffer, Clocks, Fault, Shared, distinct
from tools.ptx.parser import TYPES, Instruction, Module, Unsupported, names, parse

# Address bits: of one global buffer, and of one block's shared memory. Block 0 means "this one".
_BUFFER = 40
_BLOCK = 24
_BATCH_THREADS = 8192
_WARP_WIDE = ("bar", "barrier", "elect", "ldmatrix", "redux", "shfl", "stmatrix")
_SPACES = ("global", "shared", "shared::cta", "shared::cluster")
_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_ATOMICS |= {"and": np.bitwise_and, "or": np.bitwise_or}


@dataclasses.dataclass(frozen=True)
class Launch:
    ptx: str
    blocks: int
    threads: int
    cluster: int = 1
    shared_bytes: int = 0
    # Pallas's own kernels store one shared value from many lanes at once. Ours have one writer.
    allows_echoes: bool = False

    @functools.cached_property
    def module(self) -> Module:
        return parse(self.ptx)


@dataclasses.dataclass
class Counts:
    """What the blocks that ran did. The buffers count their own traffic."""

    blocks: int = 0
    warp_instructions: int = 0
    # By opcode.
    lanes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    bank_conflicts: int = 0
    bytes_in_flight: int = 0  # Of the largest inputs: the most that each block keeps requested.


class _Batch:
    """Whole clusters that advance together. The lowest address runs first, so lanes reconverge."""

    def __init__(
        self,
        launch: Launch,
        buffers: Sequence[Buffer],
        blocks: Sequence[int],
        counts: Counts,
        decoded: dict[Instruction, arithmetic.Decoded],
    ) -> None:
        self.launch = launch
        self.module = launch.module
        self.buffers = buffers
        self.counts = counts
        self.decoded = decoded
        self.size = len(blocks) * launch.threads
        self.everyone = np.arange(self.size)
        self.stalled = np.zeros(self.size, bool)
        self.block, tid = np.divmod(self.everyone, launch.threads)
        self.clocks = Clocks(self.size // WARP, launch.cluster * launch.threads // WARP)
        self.shared = Shared(
            len(blocks), launch.shared_bytes, self.clocks, self.size, launch.allows_echoes
        )
        self.barriers = Barriers(self.clocks, self.size, launch.threads, launch.cluster)
        self.visits = np.full((len(blocks), self.clocks.per_cluster), -1)  # Last remote accesses.
        self.pending = set()
        self.requested = 0
        self.copies = [0]
        self.in_flight = 0
        self.largest = max((b.data.size for b in buffers if b.role == "input"), default=0)
        ctaid = np.asarray(blocks)[self.block]
        rank = self.block % launch.cluster
        special = {
            "%tid.x": tid,
            "%laneid": tid % WARP,
            "%ctaid.x": ctaid,
            "%ntid.x": launch.threads,
        }
        special |= {
            "%cluster_ctaid.x": rank,
            "%cluster_ctarank": rank,
            "%cluster_nctaid.x": launch.cluster,
        }
        special |= {f"%{n}.{d}": 0 for n in ("tid", "ctaid", "cluster_ctaid") for d in "yz"}
        special |= {name: i + 1 << _BUFFER for i, name in enumerate(self.module.parameters)}
        special |= {"__dynamic_shmem__0": 0, "__local_depot0": 0, "global_smem": 0}
        self.registers = {k: np.broadcast_to(v, self.size).astype("u8") for k, v in special.items()}

    def get(self, arg: str, t: str) -> np.ndarray:
        dtype = TYPES[t]
        bits = self.registers.get(arg)
        if bits is None:
            if arg[0] == "!":
                return ~self.get(arg[1:], t)
            if arg[0] in "-0123456789":
                number = int(arg[2:], 16) if arg[:2] in ("0f", "0d") else int(arg.rstrip("U"), 0)
            elif arg.rstrip("0123456789") in self.module.registers or arg in self.module.registers:
                number = -1  # LLVM's undef: NaN, and an address out of all bounds.
            else:
                raise Unsupported(f"unknown operand {arg}")
            bits = self.registers[arg] = np.full(self.size, number % 2**64, "u8")
        if arg in self.pending:
            self.in_flight = max(self.in_flight, self.requested)
            self.pending = set()
            self.requested = 0
        if t == "pred":
            return bits.astype(bool, copy=False)
        return bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)

    def put(self, name: str, value: np.ndarray, t: str) -> None:
        if name == "_":
            return
        value = np.asarray(value).astype(TYPES[t], copy=False)
        storage = self.module.storage(name)
        if "f" in t:
            value = value.view(f"u{value.itemsize}")
        value = value.astype(storage, copy=False)
        if len(self.threads) < self.size:
            value = np.where(self.on, value, self.registers.get(name, ~storage.type(0)))
        self.registers[name] = value

    def address(self, arg: str) -> np.ndarray:
        base, offset = re.fullmatch(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\d+))?\s*\]", arg).groups()
        return self.get(base, "s64")[self.threads] + int(offset or 0)

    def in_buffer(self, address: np.ndarray, space: str) -> tuple[Buffer, np.ndarray] | None:
        """The buffer and offsets of a global access, or None for a shared one."""
        number = int(address[0] >> _BUFFER)
        if "shared" in space or (not space and number == 0):
            return None
        if not 1 <= number <= len(self.buffers):
            raise Fault("out of bounds: an address in no buffer")
        return self.buffers[number - 1], address - (number << _BUFFER)

    def in_shared(
        self, address: np.ndarray, *, is_counted: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Blocks and offsets. A block knows of an access that its mbarrier counts, and can wait."""
        own = self.block[self.threads]
        cluster = self.launch.cluster
        rank, offsets = np.divmod(address, 1 << _BLOCK)
        if rank.max() > cluster:
            raise Fault("out of bounds: a block outside the cluster")
        blocks = np.where(rank, own // cluster * cluster + rank - 1, own)
        if (remote := blocks != own).any():
            threads = self.threads[remote]
            if (self.barriers.met_in[threads] < 0).any():
                raise Fault("access to a peer block that may not have started")
            if not is_counted:
                warps = threads // WARP % self.clocks.per_cluster
                self.visits[blocks[remote], warps] = self.clocks.now(threads)
        return blocks, offsets

    def _access(self, instruction: Instruction, *known: str) -> tuple[str, str]:
        (t,) = instruction.expect(*_SPACES, "v2", "v4", *known)
        return t, next((m for m in instruction.modifiers if m in _SPACES), "")

    def ld(self, instruction: Instruction) -> None:
        targets = names(instruction.args[0])
        source = instruction.args[1]
        if instruction.modifiers[0].startswith("param"):
            (t,) = instruction.expect("param", "param::entry")
            return self.put(targets[0], self.get(source.strip("[]"), t), t)
        t, space = self._access(instruction, "nc")
        address = self.address(source)
        size = TYPES[t].itemsize * len(targets)
        place = self.in_buffer(address, space)
        if place is None:
            data = self.shared.load(self.threads, *self.in_shared(address), size)
        else:
            data = place[0].load(self.threads, place[1], size)
            self.requested += data.size if place[0].data.size == self.largest else 0
            self.pending.update(targets)
        values = np.zeros((len(targets), self.size), TYPES[t])
        values[:, self.threads] = data.view(TYPES[t]).T
        for name, value in zip(targets, values, strict=True):
            self.put(name, value, t)

    def _st_async(self, instruction: Instruction) -> None:
        (t,) = instruction.expect(
            "async", "weak", "shared::cluster", "mbarrier::complete_tx::bytes"
        )
        target, value, mbarrier = instruction.args
        blocks, offsets = self.in_shared(self.address(target), is_counted=True)
        owners, places = self.in_shared(self.address(mbarrier), is_counted=True)
        if (blocks != owners).any():
            raise Fault("an asynchronous store and its mbarrier in different blocks")
        data = self.get(value, t)[self.threads, None].view("u1")
        words = self.shared.store(self.threads, blocks, offsets, data)
        tickets = self.barriers.deliver(self.threads, owners << _BLOCK | places, data.shape[1])
        self.shared.ticket[words] = np.repeat(tickets, len(words) // len(tickets))

    def st(self, instruction: Instruction) -> None:
        if "async" in instruction.modifiers:
            return self._st_async(instruction)
        t, space = self._access(instruction)
        parts = [self.get(name, t)[self.threads] for name in names(instruction.args[1])]
        address = self.address(instruction.args[0])
        data = np.stack(parts, 1).view("u1")
        if place := self.in_buffer(address, space):
            place[0].store(self.threads, place[1], data)
        else:
            self.shared.store(self.threads, *self.in_shared(address), data)

    def _matrices(
        self, instruction: Instruction, address: str
    ) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """For each register, the blocks and offsets of its parts."""
        instruction.expect("sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", *_SPACES)
        self._whole_warps()
        count = next(int(m[1]) for m in instruction.modifiers if m[0] == "x")
        given = self.threads, self.address(address)
        transposed = "trans" in instruction.modifiers
        return [
            list(map(self.in_shared, matrices.places(*given, i, transposed))) for i in range(count)
        ]

    def ldmatrix(self, instruction: Instruction) -> None:
        targets, address = instruction.args
        for name, parts in zip(names(targets), self._matrices(instruction, address), strict=True):
            data = [self.shared.load(self.threads, *part, 4 // len(parts)) for part in parts]
            words = np.zeros(self.size, "u4")
            words[self.threads] = np.hstack(data).view("u4")[:, 0]
            self.put(name, words, "b32")

    def stmatrix(self, instruction: Instruction) -> None:
        address, sources = instruction.args
        for name, parts in zip(names(sources), self._matrices(instruction, address), strict=True):
            data = self.get(name, "b32")[self.threads, None].view("u1")
            for part, values in zip(parts, np.hsplit(data, len(parts)), strict=True):
                self.shared.store(self.threads, *part, values)

    def red(self, instruction: Instruction) -> None:
        (t,) = instruction.expect("global", *_ATOMICS)
        if "f" in t:
            raise Fault("a floating-point atomic, whose result depends on the order of the blocks")
        buffer, offsets = self.in_buffer(self.address(instruction.args[0]), "global")
        values = self.get(instruction.args[1], t)[self.threads]
        buffer.combine(self.threads, offsets, values, _ATOMICS[instruction.modifiers[1]])

    def prefetch(self, instruction: Instruction) -> None:
        instruction.expect("global", "L2")
        buffer, offsets = self.in_buffer(self.address(instruction.args[0]), "global")
        if offsets.min() < 0 or offsets.max() >= buffer.data.size:
            raise Fault("out of bounds: prefetch")

    def cp(self, instruction: Instruction) -> None:
        instruction.expect("async", "ca", "cg", "shared", "global", "commit_group", "wait_group")
        shared = self.shared
        threads = self.threads
        args = instruction.args
        if "commit_group" in instruction.modifiers:
            shared.committed[threads] += 1
            self.copies.append(0)
        elif "wait_group" in instruction.modifiers:
            left = int(args[0])
            shared.completed[threads] = shared.committed[threads] - left
            self.in_flight = max(
                self.in_flight, sum(self.copies[-left - 1 :] if left else self.copies)
            )
            self.copies = self.copies[-left - 1 :]
        else:
            size = int(args[2])
            read = self.get(args[3] if args[3:] else args[2], "u32")[threads]
            if read.max() > size or (size < 16 and "cg" in instruction.modifiers):
                raise Fault("an asynchronous copy of a size that it cannot have")
            data = np.zeros((len(threads), size), "u1")
            for count in np.unique(read[read > 0]).tolist():
                real = read == count
                buffer, offsets = self.in_buffer(self.address(args[1])[real], "global")
                data[real, :count] = buffer.load(threads[real], offsets, count, size)
            self.copies[-1] += int(read.sum())
            shared.store(threads, *self.in_shared(self.address(args[0])), data, is_async=True)

    def mov(self, instruction: Instruction) -> None:
        (t,) = instruction.expect()
        targets, sources = map(names, instruction.args)
        if t == "pred":
            return self.put(targets[0], self.get(sources[0], t), t)
        width = 8 * TYPES[t].itemsize
        packed = width // len(sources)
        unpacked = width // len(targets)
        parts = (self.get(s, f"b{packed}").astype(f"u{width // 8}") for s in sources)
        bits = functools.reduce(np.bitwise_or, (x << i * packed for i, x in enumerate(parts)))
        for i, name in enumerate(targets):
            self.put(name, bits >> i * unpacked, f"b{unpacked}")

    def cvta(self, instruction: Instruction) -> None:
        (t,) = instruction.expect("to", "local", *_SPACES)
        self.put(instruction.args[0], self.get(instruction.args[1], t), t)

    def mapa(self, instruction: Instruction) -> None:
        (t,) = instruction.expect("shared::cluster")
        target, address, rank = instruction.args
        offset = self.get(address, t) % (1 << _BLOCK)
        self.put(target, offset | self.get(rank, "u32") + 1 << _BLOCK, t)

    def _whole_warps(self) -> None:
        if len(self.threads) != WARP * distinct(self.threads // WARP):
            raise Fault("a warp-wide instruction on part of a warp")

    def shfl(self, instruction: Instruction) -> None:
        instruction.expect("sync", "bfly", "idx")
        target, value, lane, clamp, members = instruction.args
        if clamp != "31" or members != "-1" or "|" in target:
            raise Unsupported(f"shuffle over part of a warp: {instruction.text}")
        self._whole_warps()
        lane = self.get(lane, "s32") % WARP
        source = (
            self.everyone ^ lane
            if "bfly" in instruction.modifiers
            else self.everyone & -WARP | lane
        )
        self.put(target, self.get(value, "b32")[source], "b32")

    def elect(self, instruction: Instruction) -> None:
        instruction.expect("sync")
        self._whole_warps()
        self.put(instruction.args[0].split("|")[1], self.everyone % WARP == 0, "pred")

    def fence(self, instruction: Instruction) -> None:
        instruction.expect("mbarrier_init", "release", "cluster", "proxy", "async", "shared::cta")
        if "mbarrier_init" in instruction.modifiers:
            self.barriers.fence_inits(self.threads)

    def griddepcontrol(self, instruction: Instruction) -> None:
        instruction.expect("wait", "launch_dependents")  # Kernels run one after another here.

    def redux(self, instruction: Instruction) -> None:
        (t,) = instruction.expect("sync", *_ATOMICS)
        if "f" in t:
            raise Unsupported(f"floating-point reduction: {instruction.text}")
        self._whole_warps()
        (target, value, members) = instruction.args
        op = instruction.modifiers[1]
        own = self.get(value, t)
        counts = self.get(members, "u32")[:, None] >> np.arange(WARP) & 1
        lanes = np.repeat(own.reshape(-1, WARP), WARP, 0)
        terms = np.where(counts, lanes, 0 if op == "add" else own[:, None])
        self.put(target, _ATOMICS[op].reduce(terms, 1, dtype=own.dtype), t)

    def bar(self, instruction: Instruction) -> None:
        instruction.expect("sync", "warp")
        self._whole_warps()
        if "warp" in instruction.modifiers:
            return self.barriers.sync_warp(self.threads)
        number, *count = (self.get(arg, "s32")[self.threads] for arg in instruction.args)
        self.barriers.sync(self.threads, number, int(count[0][0]) if count else self.launch.threads)

    def barrier(self, instruction: Instruction) -> None:
        instruction.expect("cluster", "arrive", "wait", "release", "relaxed", "acquire", "aligned")
        self._whole_warps()
        if "arrive" in instruction.modifiers:
            self.barriers.arrive_in_cluster(self.threads, "relaxed" not in instruction.modifiers)
        else:
            self.barriers.wait_in_cluster(self.threads)

    def mbarrier(self, instruction: Instruction) -> None:
        kinds = ("init", "arrive", "try_wait", "parity", "release", "acquire", "cta", "cluster")
        instruction.expect(*kinds, "expect_tx", *_SPACES)
        kind = instruction.modifiers[0]
        args = instruction.args
        blocks, offsets = self.in_shared(self.address(args[0 if kind == "init" else 1]))
        places = blocks << _BLOCK | offsets
        last = args[-1]
        if kind == "init":
            self.barriers.init(self.threads, places, self.get(last, "u32")[self.threads])
        elif kind == "arrive":
            count = int(self.get(last, "u32")[self.threads[0]]) if args[2:] else 1
            announces = "expect_tx" in instruction.modifiers
            self.barriers.arrive(self.threads, places, *((1, count) if announces else (count, 0)))
        else:
            parities = self.get(args[2], "u32")[self.threads]  # Clusters may be a step apart.
            for parity in np.unique(parities):
                own = parities == parity
                self.barriers.wait(self.threads[own], places[own], int(parity))
            self.put(args[0], np.ones(self.size, bool), "pred")

    _HANDLED = frozenset(
        """bar barrier cp cvta elect fence griddepcontrol ld ldmatrix mapa mbarrier mov prefetch red
        redux shfl st stmatrix""".split()
    )

    def _execute(self, instruction: Instruction) -> None:
        if instruction.op in self._HANDLED:
            return getattr(self, instruction.op)(instruction)
        if instruction not in self.decoded:
            self.decoded[instruction] = arithmetic.decode(instruction)
        formula, types, result = self.decoded[instruction]
        value = formula(*map(self.get, instruction.args[1:], types))
        self.put(instruction.args[0], value, result)

    def _run_straight(self, pc: np.ndarray, at: int, group: np.ndarray, stops: set[int]) -> None:
        """Runs the threads in `group` up to the next branch, barrier or label."""
        code = self.module.code
        members = np.flatnonzero(group)
        warps = distinct(members // WARP)
        while True:
            instruction = code[at]
            if instruction.op in _WARP_WIDE and len(members) < warps * WARP:
                # The other lanes may be in a branch that the compiler placed further down.
                pc[group] = at
                here = np.flatnonzero(pc == at)
                self.stalled[here] = len(here) < WARP * distinct(here // WARP)
                return
            at += 1
            self.on = group
            self.threads = members
            if instruction.guard:
                self.on = group & self.get(instruction.guard, "pred")
                self.threads = np.flatnonzero(self.on)
            self.counts.warp_instructions += warps
            self.counts.lanes[instruction.op] += len(self.threads)
            if instruction.op in ("bra", "ret"):
                instruction.expect("uni")
                pc[group] = at
                pc[self.on] = self.module.target(instruction) if instruction.args else len(code)
                return
            try:
                if len(self.threads):
                    self._execute(instruction)
            except Fault as fault:
                raise Fault(f"{fault}: {instruction.text}") from None
            if at in stops or instruction.op in ("bar", "barrier", "mbarrier"):
                pc[group] = at
                return

    def run(self) -> None:
        end = len(self.module.code)
        pc = np.zeros(self.size, int)
        stops = {*self.module.labels.values(), end}
        while (pc < end).any():
            self.barriers.wake()
            ready = ~self.barriers.blocked & ~self.stalled & (pc < end)
            if not ready.any():
                is_stuck = self.stalled.any()
                cause = ": part of a warp waits for lanes that never come" if is_stuck else ""
                raise Fault(f"deadlock{cause}")
            at = pc[ready].min()
            self._run_straight(pc, at, ready & (pc == at), stops)
        self.barriers.wake()
        at_exit = self.clocks.known.reshape(len(self.visits), -1, self.clocks.per_cluster).max(1)
        if (self.visits >= at_exit).any() or not self.barriers.all_were_awaited():
            raise Fault("a block may exit while a peer still uses its shared memory")
        self.counts.blocks += len(self.visits)
        self.counts.bank_conflicts += self.shared.conflicts
        self.counts.bytes_in_flight = max(
            self.counts.bytes_in_flight, self.in_flight // len(self.visits)
        )


def run(launch: Launch, buffers: Sequence[Buffer], clusters: Sequence[int] | None = None) -> Counts:
    """Runs the whole grid, or only the given clusters of it."""
    if len(buffers) != len(launch.module.parameters):
        raise Fault(f"{len(buffers)} buffers for {len(launch.module.parameters)} parameters")
    chosen = range(launch.blocks // launch.cluster) if clusters is None else clusters
    counts = Counts()
    decoded = {}
    step = max(_BATCH_THREADS // (launch.threads * launch.cluster), 1)
    with np.errstate(all="ignore"):
        for at in range(0, len(chosen), step):
            blocks = [
                c * launch.cluster + r
                for c in chosen[at : at + step]
                for r in range(launch.cluster)
            ]
            _Batch(launch, buffers, blocks, counts, decoded).run()
    if clusters is None and not all(buffer.written.all() for buffer in buffers):
        raise Fault("part of a result was never written")
    return counts
