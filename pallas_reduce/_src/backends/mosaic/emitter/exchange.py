"""Combining values across threads: shuffles, then shared memory, then the cluster's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from pallas_reduce._src.backends.mosaic.emitter import evaluate, instructions, values, words
from pallas_reduce._src.backends.mosaic.emitter.evaluate import State
from pallas_reduce._src.backends.mosaic.emitter.geometry import Thread
from pallas_reduce._src.backends.mosaic.emitter.instructions import Address
from pallas_reduce._src.backends.mosaic.emitter.values import Value
from pallas_reduce._src.backends.mosaic.planner.kernel import FOLD_WORDS, MBARRIER_BYTES, WARP
from pallas_reduce._src.ir.dtypes import UINT32
from pallas_reduce._src.ir.nodes import Node


def _masks(first: int, count: int) -> list[int]:
    """The lane bits that tell apart `count` lanes, `first` apart."""
    return [first << bit for bit in range(count.bit_length() - 1)]


def _travelling(scalars: Sequence[Value]) -> list[Value]:
    """Their words. Constants are the same in every thread, so they stay."""
    return [word for x in scalars if x.constant is None for word in words.of(x)]


def _write(address: Address, pitch: int, scalars: Sequence[Value], guard: Value) -> None:
    for i, word in enumerate(_travelling(scalars)):
        instructions.store(address + i * pitch, 4, [word], guard)


def _read(address: Address, pitch: int, like: Sequence[Value]) -> list[Value]:
    scalars = []
    for x in like:
        if x.constant is not None:
            scalars.append(x)
            continue
        count = max(x.dtype.itemsize // 4, 1)
        packet = [instructions.load(address + i * pitch, 4)[0] for i in range(count)]
        scalars.append(words.element(packet, 0, x.dtype))
        address += count * pitch
    return scalars


def _merge_slots(
    thread: Thread, stage: Sequence[Node], like: list[State], first: Address, pitch: int, count: int
) -> list[State]:
    """Every warp merges all `count` slots by itself, which saves a second barrier."""
    kernel = thread.kernel
    width = len(like[0])
    lanes = min(kernel.lanes, count)
    step = 4 * kernel.inner
    first += thread.in_block % lanes * step
    flat = [x for state in like for x in state]
    slots = [_read(first + slot * step, pitch, flat) for slot in range(0, count, lanes)]
    masks = _masks(kernel.inner, lanes)
    return [
        evaluate.merge(stage, [slot[at : at + width] for slot in slots], masks)
        for at in range(0, len(flat), width)
    ]


def _mbarrier(thread: Thread, buffer: Address, half: Value | int) -> Address:
    return buffer + thread.kernel.slots_bytes + half * MBARRIER_BYTES


def prepare(thread: Thread, buffer: Address) -> None:
    """Every thread calls this first, and then `meet` before its first `all_reduce`."""
    if thread.kernel.has_mbarriers:
        for half in range(2):
            instructions.create_mbarrier(_mbarrier(thread, buffer, half), thread.leads_block)
        instructions.publish_mbarriers()


def meet(thread: Thread) -> None:
    if thread.kernel.has_mbarriers:
        instructions.wait_for_cluster()


def _send_and_wait(
    thread: Thread, mbarrier: Address, parity: Value, slot: Address, scalars: Sequence[Value]
) -> None:
    """Fills `slot` in every block of the cluster, and waits until all of this block's are filled.

    A block sends only after a barrier of its own. So whoever has its words knows that it has read
    those of the turn before, and may overwrite them in the next.
    """
    kernel = thread.kernel
    if not kernel.warp_slots:
        instructions.block_barrier()
    sent = _travelling(scalars) or [values.constant(0, UINT32)]
    instructions.expect_bytes(mbarrier, 4 * len(sent) * kernel.cluster_slots, thread.leads_block)
    rank = thread.in_block % kernel.cluster
    target = instructions.in_peer(slot, rank)
    counter = instructions.in_peer(mbarrier, rank)
    for i, word in enumerate(sent):
        sends = thread.in_block < kernel.cluster
        instructions.send(target + i * kernel.slots_pitch, word, counter, sends)
    instructions.wait_for_phase(mbarrier, parity)


def all_reduce(
    thread: Thread, memory: Address, turn: Value, stage: Sequence[Node], states: list[State]
) -> list[State]:
    """Gives every thread of the thread group the joint state of each row of its bundle.

    `turn` counts the calls, which use the halves of the buffer in turn. A thread can then only
    overwrite a slot after a barrier that all its readers have passed.
    """
    kernel = thread.kernel
    masks = _masks(kernel.inner, kernel.lanes)
    states = [evaluate.merge(stage, [state], masks) for state in states]
    pitch = kernel.slots_pitch
    half = turn % 2
    buffer = memory + half * (pitch * kernel.state_words) + thread.inner * 4
    step = 4 * kernel.inner
    if kernel.warp_slots:
        warps = kernel.threads // kernel.lanes
        leads_warp = values.apply("eq", thread.in_block % kernel.lanes, 0)
        flat = [x for state in states for x in state]
        _write(buffer + thread.number // WARP * step, pitch, flat, leads_warp)
        instructions.block_barrier()
        first = buffer + thread.outer * (warps * step)
        states = _merge_slots(thread, stage, states, first, pitch, warps)
    if kernel.cluster_slots:
        # Blocks push their state to every peer. After the wait nobody touches another block's
        # memory, so each may exit when it likes.
        first = buffer + 4 * kernel.warp_slots + thread.outer * (kernel.cluster * step)
        slot = first + thread.rank * step
        flat = [x for state in states for x in state]
        if kernel.has_mbarriers:
            _send_and_wait(thread, _mbarrier(thread, memory, half), turn // 2 % 2, slot, flat)
        else:
            peer = instructions.in_peer(slot, thread.in_block % kernel.cluster)
            _write(peer, pitch, flat, thread.in_block < kernel.cluster)
            instructions.cluster_barrier()
        states = _merge_slots(thread, stage, states, first, pitch, kernel.cluster)
    return states


def _add_in_shared_memory(
    thread: Thread, scratch: Address, sums: list[Value], sources: Sequence[Value], adds: Value
) -> list[Value]:
    """Where `adds` holds, the totals of the `sums` of the block's threads with those numbers."""
    pitch = 4 * thread.kernel.block_threads
    per_round = FOLD_WORDS * 4 // max(x.dtype.itemsize for x in sums)

    def add(chunk: list[Value]) -> list[Value]:
        parts = [_read(scratch + source * 4, pitch, chunk) for source in sources]
        return [functools.reduce(operator.add, column) for column in zip(*parts, strict=True)]

    totals: list[Value] = []
    for at in range(0, len(sums), per_round):
        chunk = sums[at : at + per_round]
        instructions.block_barrier()
        _write(scratch + thread.number * 4, pitch, chunk, values.TRUE)
        instructions.block_barrier()
        totals += values.update_if(adds, functools.partial(add, chunk), chunk)
    return totals


def add_across_thread_groups(thread: Thread, scratch: Address, sums: list[Value]) -> list[Value]:
    """Adds up the accumulators of a block's thread groups, in a fixed order, for the first one."""
    kernel = thread.kernel
    threads = kernel.inner * kernel.threads
    for mask in _masks(1, kernel.inner) + _masks(threads, max(WARP // threads, 1)):
        sums = [x + words.butterfly(x, mask) for x in sums]
    stride = max(threads, WARP)
    if kernel.block_threads == stride:
        return sums
    first = thread.number % stride
    sources = [first + start for start in range(0, kernel.block_threads, stride)]
    return _add_in_shared_memory(thread, scratch, sums, sources, values.TRUE)


def add_neighbours(thread: Thread, x: Value, lanes: int) -> Value:
    """The sum over each aligned run of `lanes` threads of a thread group."""
    for mask in _masks(thread.kernel.inner, lanes):
        x += words.butterfly(x, mask)
    return x


def add_periodically(
    thread: Thread, scratch: Address, sums: list[Value], period: int
) -> list[Value]:
    """Gives a thread group's first `period` threads in a block the sums of every `period`-th."""
    kernel = thread.kernel
    place = thread.in_block % kernel.lanes
    distance = period
    while distance < kernel.lanes:
        source = (thread.lane + distance * kernel.inner) % WARP
        exists = place + distance < kernel.lanes
        sums = [values.select(exists, x + words.from_lane(x, source), x) for x in sums]
        distance *= 2
    if kernel.threads == kernel.lanes:
        return sums
    # Each warp starts at another place in the period, unless that divides its lanes.
    first = thread.number - thread.in_block * kernel.inner
    sources = [
        first + ((place + -start % period) % period + start) * kernel.inner
        for start in range(0, kernel.threads, kernel.lanes)
    ]
    return _add_in_shared_memory(thread, scratch, sums, sources, thread.in_block < period)
