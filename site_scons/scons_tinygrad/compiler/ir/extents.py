"""How much of a padded tensor a call needs. Kernels read this as they start, and skip the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

_MOST_TERMS = 3  # each is an operand of a kernel


@dataclass(frozen=True)
class Term:
    """Stands for `length * times / per`, rounded up, and `plus` more."""

    length: Any  # one int64. It is a Value in a graph, and a View in a plan
    times: int = 1
    per: int = 1
    plus: int = 0

    def scaled(self, times: int, per: int) -> Term:
        carried = self.plus + (self.per > 1 and times > 1)  # what was rounded up grows too
        common = math.gcd(self.times * times, self.per * per)
        return Term(self.length, self.times * times // common, self.per * per // common, -(-carried * times // per))


@dataclass(frozen=True)
class Extent:
    """Says that along an axis, no place is needed that lies past the largest of the terms."""

    terms: tuple[Term, ...]

    @staticmethod
    def of(length: Any) -> Extent:
        return Extent((Term(length),))

    def scaled(self, times: int, per: int = 1) -> Extent:
        return self if times == per else Extent(tuple(term.scaled(times, per) for term in self.terms))

    def shifted(self, plus: int) -> Extent:
        return Extent(tuple(replace(term, plus=term.plus + plus) for term in self.terms))

    def with_lengths(self, new: Callable[[Any], Any]) -> Extent:
        return Extent(tuple(replace(term, length=new(term.length)) for term in self.terms))

    def joined(self, other: Extent) -> Extent | None:
        """Returns one that covers both, or None if that would be too long to be worth computing."""
        largest: dict[Term, int] = {}
        for term in (*self.terms, *other.terms):
            key = replace(term, plus=0)
            largest[key] = max(term.plus, largest.get(key, term.plus))
        terms = tuple(replace(key, plus=plus) for key, plus in largest.items())
        return Extent(terms) if len(terms) <= _MOST_TERMS else None


Extents = Mapping[int, Extent]  # by axis. One that has none is needed whole


@dataclass(frozen=True)
class Need:
    """What a call needs of one node."""

    extents: Extents = field(default_factory=dict)  # of its result. A kernel may compute more
    # Where a sum's terms end. A product must stop there. A reduction must stop within OVERRUN terms, which are neutral.
    depth: Extent | None = None

    @property
    def lengths(self) -> list[Any]:
        return [term.length for own in (*self.extents.values(), self.depth) if own for term in own.terms]

    def with_lengths(self, new: Callable[[Any], Any]) -> Need:
        extents = {axis: own.with_lengths(new) for axis, own in self.extents.items()}
        return Need(extents, self.depth and self.depth.with_lengths(new))


OVERRUN = 16  # the widest vector of a reduction


def matching_axes(first: Sequence[int], second: Sequence[int]) -> list[tuple[slice, slice]]:
    """Returns the shortest runs of axes that hold the same elements in two shapes."""
    ends = [{count: end for end, count in enumerate(accumulate(shape, mul), start=1)} for shape in (first, second)]
    cuts = [(0, 0), *((end, ends[1][count]) for count, end in ends[0].items() if count in ends[1])]
    return [(slice(start[0], stop[0]), slice(start[1], stop[1])) for start, stop in pairwise(cuts)]


def reshaped(extents: Extents, old: Sequence[int], new: Sequence[int]) -> dict[int, Extent]:
    """Returns extents that cover the same elements in another shape. Only the first of merged axes counts."""
    found = {}
    for before, after in matching_axes(old, new) if extents else ():
        sources, targets = (
            [axis for axis in range(run.start, run.stop) if shape[axis] > 1]
            for run, shape in ((before, old), (after, new))
        )
        if sources and sources[0] in extents:
            inner = math.prod(old[sources[0] + 1 : before.stop]), math.prod(new[targets[0] + 1 : after.stop])
            found[targets[0]] = extents[sources[0]].scaled(*inner)
    return found
