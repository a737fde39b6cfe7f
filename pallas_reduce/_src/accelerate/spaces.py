"""The space of a cluster, and the views that tie each value's dimensions to it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from pallas_reduce._src.plan.problem import Shape

# For each dimension of a value, the dimensions of the space that it runs through, outermost first.
View = tuple[tuple[int, ...], ...]


class MisfitError(Exception):
    """An equation cannot be written in terms of one row of the space."""


class TooCoarseError(Exception):
    """A reshape cuts a dimension of the space in two. `finer` has that cut."""

    def __init__(self, finer: Space) -> None:
        self.finer = finer


def spanned(view: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(itertools.chain(*view))


@dataclasses.dataclass(frozen=True)
class Space:
    """A shape with no dimension of size 1, and which of its dimensions make up a row."""

    shape: Shape
    is_reduced: tuple[bool, ...]

    @classmethod
    def of(cls, shape: Sequence[int], axes: Collection[int]) -> Space:
        real = [d for d, size in enumerate(shape) if size != 1]
        return cls(tuple(shape[d] for d in real), tuple(d in axes for d in real))

    def merged(self) -> Space:
        """With like neighbours as one. Spaces that are then equal have the same rows."""
        runs = itertools.groupby(range(len(self.shape)), self.is_reduced.__getitem__)
        merged = [(self.count(run), is_reduced) for is_reduced, run in runs]
        return Space(tuple(size for size, _ in merged), tuple(flag for _, flag in merged))

    def count(self, dims: Iterable[int]) -> int:
        return math.prod(self.shape[d] for d in dims)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(d for d, is_reduced in enumerate(self.is_reduced) if is_reduced)

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(d for d, is_reduced in enumerate(self.is_reduced) if not is_reduced)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        return self.count(self.axes)

    def is_row(self, view: View) -> bool:
        """Whether a value with this view differs along a row."""
        return any(self.is_reduced[d] for d in spanned(view))

    @property
    def may_have_parts(self) -> bool:
        """Whether a value may be shorter or longer than the row, which is then the last axis."""
        return self.axes == (len(self.shape) - 1,)

    def with_length(self, length: int) -> Space:
        return Space((*self.shape[:-1], length), self.is_reduced)

    def of_value(self, shape: Sequence[int], view: View) -> Space:
        """The same, with the length that this value has along the row."""
        if self.may_have_parts and self.axes in view:
            return self.with_length(shape[view.index(self.axes)])
        return self

    def is_full(self, view: View) -> bool:
        """Whether a value with this view differs from row to row, and along each."""
        return len(spanned(view)) == len(self.shape)

    def has_whole_rows(self, shape: Sequence[int]) -> bool:
        """Whether an array has one line for each row, of any length."""
        return (
            self.may_have_parts and bool(shape) and math.prod(shape[:-1]) * self.length == self.size
        )

    def _cut(self, d: int, outer: int) -> Space:
        shape = (*self.shape[:d], outer, self.shape[d] // outer, *self.shape[d + 1 :])
        return Space(shape, (*self.is_reduced[: d + 1], *self.is_reduced[d:]))

    def regrouped(self, dims: Sequence[int], shape: Sequence[int]) -> View:
        """The view of an array of `shape`, whose elements run through `dims` in order."""
        if math.prod(shape) != self.count(dims):
            raise MisfitError
        unused = list(dims)
        view = []
        for size in shape:
            group = []
            while size > 1:
                d = unused.pop(0)
                if size % self.shape[d] == 0:
                    size //= self.shape[d]
                    group.append(d)
                elif self.shape[d] % size == 0:
                    raise TooCoarseError(self._cut(d, size))
                else:
                    raise MisfitError
            view.append(tuple(group))
        return tuple(view)

    def natural_view(self, shape: Sequence[int]) -> View:
        """For an array with a value for each element of the space, or some for each row."""
        is_full = math.prod(shape) == self.size
        if not is_full and self.has_whole_rows(shape) and shape[-1] > 1:
            return (*self.regrouped(self.batch_axes, shape[:-1]), self.axes)
        return self.regrouped(range(len(self.shape)) if is_full else self.batch_axes, shape)
