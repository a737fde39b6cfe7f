"""From a jaxpr to one in which each cluster that is worth it is one call."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator

import jax
from jax.extend.core import Var

from pallas_reduce._src import compat
from pallas_reduce._src.accelerate import (
    calls,
    cost,
    extremes,
    growth,
    idioms,
    inlining,
    kinds,
    slices,
    translation,
    two_forms,
)
from pallas_reduce._src.accelerate.cost import NoGainError, Use
from pallas_reduce._src.accelerate.flow import Flow, Site, in_order
from pallas_reduce._src.accelerate.masks import Masks
from pallas_reduce._src.accelerate.remarks import Fused, LeftAlone
from pallas_reduce._src.accelerate.spaces import TooCoarseError, spanned
from pallas_reduce._src.accelerate.storage import Edges, Storage
from pallas_reduce._src.accelerate.translation import MemberMisfitError, Translation
from pallas_reduce._src.compat import Atom, equations
from pallas_reduce._src.frontend import config
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.jaxprs import names, walks

# Their bodies are rewritten too. Of a custom function that is the primal one, and not its rules.
_HOLDERS = (names.CALLS - {two_forms.two_forms_p.name}) | names.CONTROL_FLOW
_MOST_ATTEMPTS = 32
_MOST_LATER_READERS = 16


@dataclasses.dataclass(frozen=True)
class Rewritten:
    jaxpr: compat.Jaxpr
    has_derivatives: bool
    has_clusters: bool


def _with_masks(edges: Edges, call: compat.Equation, masks: Masks) -> Edges:
    return dataclasses.replace(edges, masks=tuple(x in masks for x in call.invars))


def _batched_as_written(
    rewritten: compat.Jaxpr, written: compat.Jaxpr, call: compat.Equation
) -> compat.Jaxpr:
    """The body of a function with custom rules.

    Under `vmap`, JAX takes the rules' results to have their mapped axes where the body's have them.
    The rules stay as they are written, so the new body must keep the places of the old one.
    """
    if written.effects or written.consts or written.jaxpr.is_high:
        return written
    with equations.tracing_like(call, written.in_avals) as make_jaxpr:
        return make_jaxpr(lambda *xs: two_forms.call(rewritten, written, xs))(*written.in_avals)


class _Rewriter:
    def __init__(self, jaxpr: compat.Jaxpr, edges: Edges) -> None:
        self.flow = Flow(jaxpr)
        self.storage = Storage(self.flow, edges)
        self.masks = Masks(self.flow, edges.masks)
        # The new calls, and the reductions that stay as they are.
        self.settled: set[Site] = set()
        self.members: set[Site] = set()
        self.has_derivatives = False
        self.has_clusters = False

    def results_of(self, rounds: dict[Site, int]) -> list[Var]:
        def is_done_again(site: Site) -> bool:
            y = site.eqn.outvars[0]
            is_cheap = not (rounds[site] or self.storage.is_join(y) or self.storage.is_read(y))
            if is_cheap and extremes.needs_one_value(self.flow, site, rounds.__contains__):
                return False
            return is_cheap or kinds.is_transparent(site.eqn)

        return growth.results_of(self.flow, rounds, is_done_again)

    def members_reading(self, atom: Atom) -> Iterator[Site]:
        for x in self.storage.views(atom, lambda site: kinds.is_transparent(site.eqn)):
            readers = (site for site in self.flow.readers(x) if site in self.members)
            yield from (site for site in readers if not kinds.is_transparent(site.eqn))

    def translated(self, seed: Site, results: list[Var]) -> Translation:
        space = seed.spaces[0]
        while True:
            try:
                return translation.translate(self.masks, space, self.members, results)
            except TooCoarseError as error:
                space = error.finer

    def cluster_at(self, seed: Site) -> tuple[Translation, dict[Site, int]]:
        """Grows it again without each member that turns out not to fit."""
        rows = seed.spaces[0].size // seed.spaces[0].length
        banned: set[Site] = set()
        while seed not in banned and len(banned) < _MOST_ATTEMPTS:
            self.members = growth.grown(self.flow, seed, banned)
            rounds = growth.rounds_of(self.flow, self.members)
            epilogues = {x for x in rounds if not rounds[x] and self.storage.is_epilogue(x)}
            if outsiders := epilogues | growth.partial_slices(self.flow, rounds):
                banned |= outsiders
                continue
            results = self.results_of(rounds)
            waiting = (y for y in results if rounds.get(self.flow.producer(y) or seed))
            cost.check_rounds(rounds, waiting_rows=any(kinds.size(y) > rows for y in waiting))
            try:
                found = self.translated(seed, results)
            except MemberMisfitError as error:
                banned.add(error.site)
                continue
            if len({d for x in found.operands for d in spanned(x.view)}) < len(found.space.shape):
                raise NoGainError("its rows are all the same")
            weight = cost.weight_to_exclude(found)
            readers = set(self.members_reading(weight.atom)) if weight else set()
            if not readers:
                return found, rounds
            banned |= readers
        self.members = set()
        raise NoGainError("its result is not used row by row, or its rule is no row program")

    def later_readers(self, found: Translation, index: int) -> list[Site]:
        """Those that can take an operand from the call's results, in place of the operand."""
        x = found.operands[index]
        aval = x.atom.aval
        is_plain = isinstance(x.atom, Var) and dtypes.is_float(aval.dtype) and not aval.weak_type
        is_first = all(other.atom is not x.atom for other in found.operands[:index])
        varies_alike = compat.varying_axes(aval) == compat.varying_axes(found.results[0].atom.aval)
        readers = self.flow.readers(x.atom)
        is_full = kinds.size(x.atom) == found.space.size and len(readers) <= _MOST_LATER_READERS
        if not (is_plain and is_first and varies_alike and is_full):
            return []
        last = max(site.position for site in self.members)
        return [site for site in readers if site.position > last]

    def fuse(self, seed: Site) -> None:
        if reason := seed.why_unfusable:
            raise NoGainError(reason)
        cost.check_rows(seed.spaces[0])
        found, rounds = self.cluster_at(seed)
        neighbours = [site for site in found.sites - {seed} if not kinds.is_view(site.eqn)]
        if seed.name == "row_map" and not neighbours:
            return
        use = cost.use_of(self.storage, found, rounds)
        later = {i: self.later_readers(found, i) for i in range(len(found.operands))}
        renamed = {i: Var(found.operands[i].atom.aval) for i, sites in later.items() if sites}
        feeds = self.storage.feeds_merged_products
        with_barriers = [i for i, y in enumerate(found.results) if feeds(y.atom)]
        try:
            eqn = calls.equation_for(
                found,
                cost.order_of(found),
                list(renamed),
                with_barriers,
                seed.eqn,
                only_derivatives=use is Use.WHEN_DIFFERENTIATED,
            )
        except Exception as error:  # Such as a reshape that an Explicit sharding does not allow.
            cause = str(error).partition("\n")[0]
            raise NoGainError(f"it cannot be bound as one call: {cause}") from error
        eqn = eqn.replace(
            invars=[x.atom for x in found.operands],
            outvars=[*(y.atom for y in found.results), *renamed.values()],
            source_info=seed.eqn.source_info,
        )
        if use is Use.WHEN_DIFFERENTIATED:
            remark = Fused("it gains from a kernel only when it is differentiated")
        else:
            remark = Fused()
        self.settled.add(self.flow.merge(self.members, equations.with_note(eqn, remark)))
        self.has_clusters = True
        for i, v in renamed.items():
            for site in later[i]:
                self.flow.redirect(site, found.operands[i].atom, v)

    def leave_alone(self, seed: Site, reason: str) -> None:
        """One remark stands for all the reductions of a cluster."""
        reductions = {site for site in self.members if site.spaces} | {seed}
        self.settled |= reductions
        if seed.name != "row_map":
            seed.eqn = equations.with_note(seed.eqn, LeftAlone(reason))

    def fuse_all(self) -> None:
        for site in in_order(self.flow.sites):
            if site.name == "gather":
                idioms.show_pick(self.flow, site)
            elif site.name == "slice":
                slices.move_before_the_product(self.flow, site)
        for seed in in_order(self.flow.sites):
            if seed in self.flow.sites and seed not in self.settled and self.is_seed(seed):
                self.members = set()
                try:
                    self.fuse(seed)
                except NoGainError as error:
                    self.leave_alone(seed, str(error))

    def is_seed(self, site: Site) -> bool:
        """A custom function with more than arithmetic in it is rewritten inside."""
        if site.name == "custom_jvp_call":
            is_small = inlining.is_small(site.eqn.params["call_jaxpr"])
            return is_small and not site.why_unfusable and bool(site.spaces)
        return bool(site.spaces)

    def descend(self, site: Site) -> None:
        def rewritten_body(body: compat.Jaxpr) -> compat.Jaxpr:
            edges = self.storage.edges_of(site, body)
            if body is walks.callee(site.eqn):
                edges = _with_masks(edges, site.eqn, self.masks)
            found = rewrite(body, edges)
            self.has_derivatives |= found.has_derivatives
            self.has_clusters |= found.has_clusters
            if found.has_clusters and equations.has_python_rules(site.eqn):
                return _batched_as_written(found.jaxpr, body, site.eqn)
            return found.jaxpr

        params = dict(site.eqn.params)
        for name, value in params.items():
            if equations.is_jaxpr(value):
                params[name] = rewritten_body(value)
        if "branches" in params:
            params["branches"] = tuple(map(rewritten_body, params["branches"]))
        site.eqn = site.eqn.replace(params=params)

    def run(self) -> None:
        self.fuse_all()
        for site in in_order(self.flow.sites):
            if equations.is_differentiated(site.eqn):
                self.has_derivatives = True
            elif site.name in _HOLDERS and site not in self.settled:
                self.descend(site)


# One jaxpr gives one jaxpr, so that a jitted layer is rewritten, and then compiled, once.
_rewritten: weakref.WeakKeyDictionary[compat.Jaxpr, dict[object, Rewritten]]
_rewritten = weakref.WeakKeyDictionary()


def rewrite(jaxpr: compat.Jaxpr, edges: Edges) -> Rewritten:
    known = _rewritten.setdefault(jaxpr, {})
    key = edges, config.current_backend(), jax.dtypes.canonicalize_dtype("int64")
    if key not in known:
        rewriter = _Rewriter(jaxpr, edges)
        rewriter.run()
        flow = rewriter.flow
        new = equations.with_equations(jaxpr, flow.equations(), flow.results)
        known.setdefault(key, Rewritten(new, rewriter.has_derivatives, rewriter.has_clusters))
    return known[key]


def rewrite_call(jaxpr: compat.Jaxpr) -> Rewritten:
    """For a whole call. A jitted function stays one, so that calling it eagerly stays quick."""
    eqns = equations.opened(jaxpr).eqns
    if [eqn.primitive.name for eqn in eqns] != ["jit"] or equations.is_differentiated(eqns[0]):
        return rewrite(jaxpr, Edges.all(jaxpr, stored=True))
    (eqn,) = eqns
    edges = Edges.all(eqn.params["jaxpr"], stored=True)
    body = rewrite(eqn.params["jaxpr"], _with_masks(edges, eqn, Masks(Flow(jaxpr))))
    eqn = eqn.replace(params=eqn.params | {"jaxpr": body.jaxpr})
    new = equations.with_equations(jaxpr, [eqn], equations.opened(jaxpr).outvars)
    return dataclasses.replace(body, jaxpr=new)
