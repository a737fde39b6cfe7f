"""The kernel: for each bundle of rows, one sweep per stage and one for the results."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from pallas_reduce._src.backends.mosaic.emitter import (
    evaluate,
    exchange,
    instructions,
    staging,
    values,
)
from pallas_reduce._src.backends.mosaic.emitter.access import Cell, GlobalArray, Packets
from pallas_reduce._src.backends.mosaic.emitter.evaluate import Environment, State
from pallas_reduce._src.backends.mosaic.emitter.geometry import Rows, Span, Thread, Tile
from pallas_reduce._src.backends.mosaic.emitter.instructions import Address
from pallas_reduce._src.backends.mosaic.emitter.sums import Accumulators, Sums
from pallas_reduce._src.backends.mosaic.emitter.values import Value
from pallas_reduce._src.backends.mosaic.planner.kernel import SEARCH_DIGITS, WARP, Finish, GpuKernel
from pallas_reduce._src.ir import dtypes, monoids, nodes, selection
from pallas_reduce._src.ir.graph import Pick
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan import dots, picks, tables
from pallas_reduce._src.plan.problem import strides

_IN_ROW = nodes.placeholder("in row", dtypes.BOOL, is_row=True)


@dataclasses.dataclass(frozen=True)
class _Step:
    """One bundle: where it lies, the way to its tiles, and each row's scalars so far."""

    rows: Rows
    span: Span
    read: staging.Reader
    scalars: list[Environment]


class _Body:
    def __init__(self, kernel: GpuKernel, addresses: Sequence[Address], shared: Address) -> None:
        self.kernel = kernel
        self.problem = kernel.problem
        self.shared = shared
        self.thread = Thread(kernel)
        self.graph = self.problem.graph
        self.operands = {
            x.node: GlobalArray(
                self.thread,
                address,
                x.shape,
                x.dtype,
                is_row=x.is_row,
                packed=x if x.part else None,
            )
            for x, address in zip(self.problem.operands, addresses, strict=False)
        }
        self.arrays = dict(self.operands)  # With each table at its first entry.
        self.tables = {x.args[0]: x.args[1] for x in tables.once_per_row(self.graph)}
        self.scalar_operands = [x for x in self.operands if not x.is_row and x not in self.tables]
        self.results = [self._result(i, at) for i, at in enumerate(addresses[len(self.operands) :])]
        self.values = [
            nodes.product(*y.args) if i in kernel.accumulated and y.op == "mul" else y
            for i, y in enumerate(self.graph.values)
        ]

    def _result(self, i: int, address: Address) -> GlobalArray:
        kernel = self.kernel
        thread = self.thread
        buffer = self.kernel.stored_buffers[i]
        shape = buffer.shape
        partial = None
        stride = 0
        if i in self.problem.summed_rows:
            stride = math.prod(shape[1:]) if shape[0] > 1 else 0
            shape = shape[1:]
            partial = thread.part // kernel.thread_groups_per_partial
            if i in kernel.row_sums:
                partial *= kernel.row_sums[i].partial_sums
        elif kernel.finish is Finish.STORE_PER_PIECE:
            partial = thread.piece
            stride = strides(shape)[self.problem.axes[-1]]
        y = self.problem.results[i]
        if y.part:
            return GlobalArray(thread, address, y.shape, y.dtype, is_row=y.is_row, packed=y)
        return GlobalArray(
            thread,
            address,
            shape,
            buffer.dtype,
            is_row=y.is_row,
            partial=partial,
            partial_stride=stride,
        )

    def emit(self) -> None:
        thread = self.thread
        exchange.prepare(thread, self.shared)
        last = self.kernel.pieces - 1
        if not last:
            self._run(thread.last_span())
        elif self.problem.length % self.kernel.piece == 0:
            self._run(thread.inner_span())
        else:
            with values.when(thread.piece < last):
                self._run(thread.inner_span())
            with values.when(thread.piece >= last):
                self._run(thread.last_span())

    def _run(self, span: Span) -> None:
        scratch = self.shared + self.kernel.exchange_bytes
        stager = staging.Stager(self.thread, span, self.operands, scratch)
        accumulators = Accumulators(self.thread, span, self.results)
        zeros = accumulators.zeros()

        thread = self.thread
        loops = self.kernel.steps > 1
        zero = thread.hidden_zero() if loops else 0

        def step(number: Value, carried: list[Value]) -> list[Value]:
            sums = dict(zip(zeros, carried, strict=False))
            *scalars, ring = carried[len(zeros) :]
            # A step's scalars are loaded during the step before, which hides their latency.
            ahead = self._load_scalars(thread.rows(number + zero, 1)) if loops else []
            rows = thread.rows(number)
            found = self._scalars(rows, scalars)
            bundle = _Step(rows, span, stager.fetch(number, ring, rows), found)
            return [*self._step(number, bundle, accumulators, sums), *ahead, stager.after(ring)]

        start = [
            *zeros.values(),
            *self._load_scalars(thread.rows(0)),
            values.constant(0, dtypes.UINT32),
        ]
        stager.begin()
        if loops:
            exchange.meet(thread)
        totals = values.loop(self.kernel.steps, step, start)
        stager.end()
        if zeros:
            accumulators.store(dict(zip(zeros, totals, strict=False)), scratch)

    def _load_scalars(self, rows: Rows) -> list[Value]:
        """The words of a bundle's scalar operands, but for tables."""
        found = (self.operands[x].load(rows, self.thread.origin) for x in self.scalar_operands)
        return [word for packets in found for (packet,) in packets.values() for word in packet]

    def _scalars(self, rows: Rows, words: list[Value]) -> list[Environment]:
        """Those of each row of the bundle. It also moves each table to the bundle's entry."""
        scalars: list[Environment] = [{} for _ in self.kernel.bundled_rows]

        def add(x: Node, packets: Packets) -> None:
            for env, elements in zip(scalars, self.operands[x].unpack(packets), strict=True):
                env[x] = elements[:1]

        rest = iter(words)
        for x in self.scalar_operands:
            array = self.operands[x]
            count = max(array.size // 4, 1)
            add(x, {d: [list(itertools.islice(rest, count))] for d in array.distances})
        for table in (x for x in self.problem.operands if x.node in self.tables):
            x = table.node
            ((entry,),) = evaluate.evaluate([self.tables[x]], scalars[0])
            self.operands[x] = self.arrays[x].at_entry(entry, table.size)
            if not x.is_row:
                add(x, self.operands[x].load(rows, self.thread.origin))
        return scalars

    def _step(
        self, number: Value, step: _Step, accumulators: Accumulators, sums: Sums
    ) -> list[Value]:
        rows = step.rows
        exchanges = self.kernel.exchanges
        for k, stage in enumerate(self.graph.stages):
            turn = number * sum(exchanges) + sum(exchanges[:k])
            if stage[0].op == "cutoff":
                self._search(step, stage[0], turn)
            else:
                self._reduce(step, stage, turn)
        before = list(sums.values())

        def write(exist: Value) -> list[Value]:
            real = dataclasses.replace(step, rows=dataclasses.replace(rows, exist=exist))
            self._write_rows(real, accumulators, sums)
            self._write_scalars(real)
            return list(sums.values())

        if self.graph.largest_group > self.kernel.vector and self.kernel.threads < WARP:
            # Groups are folded by shuffles, which all thread groups of a warp must reach together.
            after = write(rows.exist)
            return [values.select(rows.exist, *pair) for pair in zip(after, before, strict=True)]
        # Thread groups with no row skip the stores. That cannot deadlock: no barrier follows, and
        # only whole warps shuffle here.
        return values.update_if(rows.exist, lambda: write(values.TRUE), before)

    def _reduce(self, step: _Step, stage: Sequence[Node], turn: Value) -> None:
        """Adds a stage's states to the step's scalars. `turn` counts the exchanges so far."""
        states = self._states(step, stage)
        if turn.equals(0):  # As late as it can be, so that the other blocks have long arrived.
            exchange.meet(self.thread)
        states = exchange.all_reduce(self.thread, self.shared, turn, stage, states)
        fields = [field for fold in stage for field in monoids.fields(fold)]
        for env, state in zip(step.scalars, states, strict=True):
            env.update((field, [x]) for field, x in zip(fields, state, strict=True))

    def _search(self, step: _Step, cutoff: Node, turn: Value) -> None:
        search = selection.Search(cutoff, SEARCH_DIGITS)
        self._hoist_scalars(step, cutoff.args)
        if turn.equals(0):
            exchange.meet(self.thread)

        def one_round(number: Value, places: list[Value]) -> list[Value]:
            scalars = [
                env | {search.place: [place], search.round: [number]}
                for env, place in zip(step.scalars, places, strict=True)
            ]
            self._reduce(dataclasses.replace(step, scalars=scalars), search.folds, turn + number)
            return [evaluate.evaluate([search.next_place], env)[0][0] for env in scalars]

        zeros = [values.constant(0, search.place.dtype)] * len(step.scalars)
        for env, place in zip(
            step.scalars, values.loop(search.rounds, one_round, zeros), strict=True
        ):
            (env[cutoff],) = evaluate.evaluate([search.result], {search.place: [place]})

    def _evaluate(self, roots: Sequence[Node], env: Environment, size: int) -> list[list[Value]]:
        return evaluate.evaluate(roots, env, size, vector=self.kernel.run)

    def _hoist_scalars(self, step: _Step, roots: Sequence[Node]) -> None:
        for env in step.scalars:
            evaluate.evaluate([x for x in nodes.walk(roots, env) if not x.is_row], env)

    def _environments(self, step: _Step, tile: Tile, roots: Sequence[Node]) -> list[Environment]:
        """For each row of the bundle, its scalars and the tile's elements that `roots` read."""
        needed = nodes.walk(roots, step.scalars[0])
        envs = [dict(env) for env in step.scalars]
        operands = [x for x in self.operands if x.is_row and x in needed]
        for x, packets in step.read(operands, step.rows, tile).items():
            for env, elements in zip(envs, self.operands[x].unpack(packets), strict=True):
                env[x] = elements
        common = {_IN_ROW: self.thread.in_row(tile.places)} if _IN_ROW in needed else {}
        for x in needed:
            if x.op == "iota":
                common[x] = [values.convert(i, x.dtype) for i in self.thread.positions(tile)]
        envs = [env | common for env in envs]
        for x in filter(tables.is_along_row, needed):
            self._look_up(x, step.rows, tile, envs)
        return envs

    def _look_up(self, x: Node, rows: Rows, tile: Tile, envs: Sequence[Environment]) -> None:
        """Adds the entries that a tile takes to each row's environment.

        Neighbours that take the same entry share a load, and so do rows of the bundle.
        """
        table, number = x.args
        size = len(tile.places) * self.kernel.run
        shared = math.gcd(tables.stretch_of(x), self.kernel.run)
        entry_size = next(y.size for y in self.problem.operands if y.node is table)
        deciding = [self.operands[y] for y in nodes.walk([number]) if y in self.operands]
        loaded: dict[tuple[Cell, ...], list[list[list[Value]]]] = {}
        for row, env in enumerate(envs):
            key = tuple(array.cell(row, 0, 0) for array in deciding)
            if key not in loaded:
                (numbers,) = self._evaluate([number], env, size)
                entries = (self.operands[table].at_entry(n, entry_size) for n in numbers[::shared])
                loaded[key] = [y.unpack(y.load(rows, self.thread.origin)) for y in entries]
            env[x] = [entry[row][0] for entry in loaded[key] for _ in range(shared)]

    def _scaled(self, stage: Sequence[Node]) -> list[Node]:
        """A lone sum's terms and scales, if each vector's sum can be scaled as a whole."""
        run = self.kernel.run
        if len(stage) > 1 or self.problem.shape[-1] % run:
            return []
        factors = dots.factors_of(self.problem, stage[0], run)
        if factors is None or factors.scale is None:
            return []
        terms = nodes.product(factors.left, factors.right)
        return [nodes.select(_IN_ROW, x, 0) for x in (terms, factors.scale)]

    def _pick(self, step: _Step, row: int, pick: Pick) -> Value:
        """One thread of the row loads the value, and the others have zero."""
        thread = self.thread
        env = dict(step.scalars[row])
        ((position,),) = evaluate.evaluate([pick.position], env)
        position = values.bitcast(position, np.dtype(f"u{position.dtype.itemsize}"))
        loads = step.rows.exist & thread.leads_thread_group & values.apply("eq", thread.piece, 0)
        loads &= position < self.problem.length
        for x in nodes.walk([pick.value], env):
            if x.is_row and x in self.operands:
                env[x] = [self.operands[x].load_at(step.rows, row, thread.index(position), loads)]
        ((value,),) = evaluate.evaluate([pick.value], env)
        zero = values.constant(0, value.dtype)
        return values.select(loads, value, zero) + zero  # As in any sum, -0 becomes 0.

    def _states(self, step: _Step, stage: Sequence[Node]) -> list[State]:
        """This thread's state for each row of the bundle."""
        # In a loop over rows the load would come late, and a search costs less.
        loaded = picks.loaded(self.problem) if self.kernel.steps == 1 else {}
        found = {x: loaded[x] for x in stage if x in loaded}
        rows = range(len(step.scalars))
        picked = [{x: self._pick(step, row, pick) for x, pick in found.items()} for row in rows]
        rest = [x for x in stage if x not in found]
        folded = map(iter, self._fold(step, rest) if rest else [[] for _ in rows])
        return [
            [own[x] if x in own else next(state) for x in stage for _ in monoids.fields(x)]
            for own, state in zip(picked, folded, strict=True)
        ]

    def _fold(self, step: _Step, stage: Sequence[Node]) -> list[State]:
        self._hoist_scalars(step, [arg for fold in stage for arg in fold.args])
        roots = [x for fold in stage for x in fold.param.state_of(_IN_ROW, *fold.args)]
        scaled = self._scaled(stage)
        count = len(roots)
        roots = scaled or roots
        is_alone = step.span.plain + len(self.thread.final_tiles(step.span)) == 1

        def visit(tile: Tile, carried: list[Value]) -> list[Value]:
            size = len(tile.places) * self.kernel.run
            merged = []
            for row, env in enumerate(self._environments(step, tile, roots)):
                found = self._evaluate(roots, env, size)
                if scaled:
                    terms, scales = (evaluate.broadcast(x, size) for x in found)
                    found = [[evaluate.scaled_sum(terms, scales, self.kernel.run)]]
                state = [value for (value,) in found]
                before = carried[row * count : (row + 1) * count]
                merged += state if is_alone else evaluate.merge(stage, [before, state])
            return merged

        start = evaluate.identity(stage) * len(step.scalars)
        flat = staging.sweep(self.thread, step.span, staging.unless_unused(visit), start)
        return [flat[at : at + count] for at in range(0, len(flat), count)]

    def _write_rows(self, step: _Step, accumulators: Accumulators, sums: Sums) -> None:
        which = [i for i, output in enumerate(self.graph.outputs) if output.is_row]
        roots = [self.values[i] for i in which]
        self._hoist_scalars(step, roots)

        def write(tile: Tile, _: list[Value]) -> list[Value]:
            size = len(tile.places) * self.kernel.run
            found: dict[int, dict[Cell, list[Value]]] = {i: {} for i in which}
            for row, env in enumerate(self._environments(step, tile, roots)):
                for i, elements in zip(which, self._evaluate(roots, env, size), strict=True):
                    cells = self.results[i].cells(row, tile)
                    for cell, x in zip(cells, evaluate.broadcast(elements, size), strict=True):
                        found[i].setdefault(cell, []).append(x)
            for i in which:
                if i in self.kernel.accumulated:
                    accumulators.add(sums, i, tile, found[i])
                else:
                    self.results[i].store(step.rows, tile, {c: x for c, (x,) in found[i].items()})
            return list(sums.values())

        def visit(tile: Tile, carried: list[Value]) -> list[Value]:
            totals = staging.unless_unused(write)(tile, list(sums.values()))
            sums.update(zip(list(sums), totals, strict=True))
            return carried

        if which:
            staging.sweep(self.thread, step.span, visit, [])

    def _write_scalars(self, step: _Step) -> None:
        """Work that only scalar results need stays on the one thread that stores them."""
        thread = self.thread
        writes = self.thread.leads_thread_group
        which = [i for i, output in enumerate(self.graph.outputs) if not output.is_row]
        if not which:
            return
        if self.kernel.finish is Finish.STORE:
            writes &= values.apply("eq", thread.piece, 0)
        rows = step.rows
        with values.when(writes):
            for i in which:
                array = self.results[i]
                result = self.values[i]
                cells = {
                    array.cell(row, 0, 0): evaluate.evaluate([result], env)[0][0]
                    for row, env in enumerate(step.scalars)
                }
                if self.kernel.finish is not Finish.ATOMIC:
                    array.store(rows, thread.origin, cells)
                    continue
                for row, steps in enumerate(self.kernel.bundled_rows):
                    distance, _, lane = cell = array.cell(row, 0, 0)
                    address = array.at(array.row_start(rows), distance + lane)
                    combine = result.args[0].param.combine
                    instructions.atomic(address, combine, cells[cell], rows.owns(steps))


def emit(kernel: GpuKernel, addresses: Sequence[Address], shared: Address) -> None:
    """Writes the code of one thread. `addresses` are the operands', then the result buffers'."""
    _Body(kernel, addresses, shared).emit()
