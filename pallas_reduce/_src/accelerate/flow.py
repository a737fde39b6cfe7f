"""A program's equations, with who reads what. Every query and edit is local, so time is linear."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from jax.extend.core import Literal, Var

from pallas_reduce._src import compat
from pallas_reduce._src.accelerate import inlining, kinds
from pallas_reduce._src.accelerate.spaces import Space
from pallas_reduce._src.compat import Atom, Equation, equations
from pallas_reduce._src.jaxprs.evaluation import variables


@dataclasses.dataclass(eq=False)
class Site:
    """An equation in its place. Sorted by `position`, each site comes after those that it needs.

    Positions are tuples, so that there is always room between two of them.
    """

    eqn: Equation
    position: tuple[int, ...]
    next_effect: Site | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @functools.cached_property
    def why_no_row_form(self) -> str | None:
        return kinds.why_no_row_form(self.eqn)

    @functools.cached_property
    def why_unfusable(self) -> str | None:
        # Its rows are residuals by now. XLA computes them again, but a kernel would store them.
        if equations.is_differentiated(self.eqn):
            return "it is differentiated already"
        return self.why_no_row_form

    @functools.cached_property
    def spaces(self) -> list[Space]:
        return kinds.spaces_of(self.eqn)


def in_order(sites: Collection[Site]) -> list[Site]:
    return sorted(sites, key=lambda site: site.position)


class Flow:
    def __init__(self, jaxpr: compat.Jaxpr) -> None:
        eqns, self.results = inlining.flattened(jaxpr)
        self.arguments = list(equations.opened(jaxpr).invars)
        self.constants = equations.constants(jaxpr)
        self.returned = set(variables(self.results))
        self.sites: set[Site] = set()
        self._producers: dict[Var, Site] = {}
        # Dictionaries as sets with an order, so that every run finds the same clusters.
        self._readers: dict[Var, dict[Site, None]] = collections.defaultdict(dict)
        last_effect = None
        for i, eqn in enumerate(eqns):
            site = self.add(eqn, (i,))
            if eqn.effects and last_effect:
                last_effect.next_effect = site
            last_effect = site if eqn.effects else last_effect

    def producer(self, atom: Atom) -> Site | None:
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def readers(self, atom: Atom) -> Collection[Site]:
        return () if isinstance(atom, Literal) else self._readers[atom]

    def successors(self, site: Site) -> Iterator[Site]:
        for v in site.eqn.outvars:
            yield from self._readers[v]
        if site.next_effect:
            yield site.next_effect

    def add(self, eqn: Equation, position: tuple[int, ...]) -> Site:
        site = Site(eqn, position)
        self._link(site)
        return site

    def _link(self, site: Site) -> None:
        self.sites.add(site)
        self._producers.update(dict.fromkeys(site.eqn.outvars, site))
        for v in variables(site.eqn.invars):
            self._readers[v][site] = None

    def remove(self, site: Site) -> None:
        self.sites.remove(site)
        for v in site.eqn.outvars:
            del self._producers[v]
        for v in variables(site.eqn.invars):
            self._readers[v].pop(site, None)

    def redirect(self, site: Site, old: Var, new: Var) -> None:
        """Has a site read another variable, which holds the same value."""
        self.remove(site)
        site.eqn = site.eqn.replace(invars=[new if x is old else x for x in site.eqn.invars])
        self._link(site)

    def overtaken(self, sites: Collection[Site], most: float = float("inf")) -> set[Site] | None:
        """The other sites that need one of `sites`, but lie before the last of those.

        None if there are more than `most`.
        """
        last = max(site.position for site in sites)
        found: set[Site] = set()
        pending = list(sites)
        while pending and len(found) <= most:
            for later in self.successors(pending.pop()):
                if later not in sites and later not in found and later.position < last:
                    found.add(later)
                    pending.append(later)
        return None if pending else found

    def merge(self, members: Collection[Site], eqn: Equation) -> Site:
        """Puts `eqn` in the place of the members. Those that others still read stay."""
        overtaken = self.overtaken(members)
        assert overtaken is not None
        last = max(site.position for site in members)
        made = set(eqn.outvars)
        for site in reversed(in_order(members)):
            results = site.eqn.outvars
            is_read = any(self._readers[v] or v in self.returned for v in results)
            if not is_read or not made.isdisjoint(results):
                self.remove(site)
            else:
                overtaken.add(site)
        call = self.add(eqn, (*last, 0))
        for i, site in enumerate(self._waiting_for(call, overtaken), 1):
            site.position = (*last, i)
        return call

    def _waiting_for(self, call: Site, candidates: set[Site]) -> list[Site]:
        found: set[Site] = set()
        pending = [call]
        while pending:
            new = candidates.intersection(self.successors(pending.pop())) - found
            found |= new
            pending += new
        return in_order(found)

    def equations(self) -> Sequence[Equation]:
        eqns = [site.eqn for site in in_order(self.sites)]
        return inlining.without_dead_code(eqns, self.results)
