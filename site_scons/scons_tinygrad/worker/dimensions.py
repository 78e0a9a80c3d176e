"""Works out from a model's declarations which of its inputs' sides share each range in `shapes`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import Error, choices
from ..formats.artifact import Dimension
from ..request import Request

MAX_LISTED_SIZES = 64
_GROWTH_ON_A_GPU = 8  # from each part of a range to the next
_LOWEST_TOP = 8  # a tile has about so many rows anyway


class Declared(NamedTuple):
    """One model's inputs and outputs. Each side is a size, a name, or "" if it has neither."""

    inputs: dict[str, list[int | str]]
    outputs: dict[str, list[int | str]]

    @staticmethod
    def of(inputs: Mapping[str, Any], outputs: Sequence[Any]) -> Declared:
        def sides(value: Any) -> list[int | str]:
            return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in value.type.tensor_type.shape.dim]

        return Declared({name: sides(own) for name, own in inputs.items()}, {own.name: sides(own) for own in outputs})

    def name_of(self, name: str, axis: int) -> str:
        side = self.inputs[name][axis] if axis < len(self.inputs[name]) else ""
        return side if isinstance(side, str) and side.isidentifier() else f"{name}[{axis}]"


def as_lists(request: Request, state: Collection[str]) -> Request:
    """For tinygrad's kernels, which have a graph for each size."""
    lists = dict(request.size_lists)
    for name, sides in request.size_ranges.items():
        ranges = [range(own[0], own[1] + 1, own[2]) if own else range(0) for own in sides]
        if name in state or any(0 in own or len(own) > MAX_LISTED_SIZES for own in ranges):
            raise Error(
                f"shapes gives {name!r} a range, and this profile runs tinygrad's kernels, which take neither state "
                f"that grows nor over {MAX_LISTED_SIZES} sizes. List a few sizes from 1 on, or build for a CPU or CUDA."
            )
        listed = lists.get(name, [()] * len(sides))
        lists[name] = tuple(tuple(sizes) or own for sizes, own in zip(ranges, listed))
    return replace(request, size_lists=lists, size_ranges={})


def ranged(request: Request, declared: Declared, inputs: Collection[str]) -> list[Dimension]:
    """Returns a dimension for each range, with every side of the `inputs` to which the model gives its name."""
    ends: dict[str, tuple[int, ...]] = {}
    sides: dict[str, list[tuple[str, int]]] = {}
    for name, ranges in request.size_ranges.items():
        if name not in declared.inputs:
            raise Error(f"shapes names {name!r}, which is not an input. {choices(name, declared.inputs)}")
        if name not in inputs or name in request.images:
            raise Error(f"shapes gives a range for {name!r}, whose shape no call can choose. Give it one shape.")
        for axis, own in ((axis, own) for axis, own in enumerate(ranges) if own):
            if ends.setdefault(dimension := declared.name_of(name, axis), own) != own:
                raise Error(f"shapes gives dimension {dimension!r} two different ranges. Use one.")
            sides.setdefault(dimension, []).append((name, axis))
    for name in inputs:
        for axis in range(len(declared.inputs[name])):
            if (dimension := declared.name_of(name, axis)) in sides and (name, axis) not in sides[dimension]:
                if name in request.shapes or name in request.images:
                    raise Error(f"shapes gives dimension {dimension!r} a range, and not in {name!r}. Use it for both.")
                sides[dimension].append((name, axis))
    return [Dimension(name, ends[name][0], ends[name][1], tuple(own), ends[name][2]) for name, own in sides.items()]


def growing(by_entry: Sequence[Sequence[Dimension]], state: Collection[str]) -> list[Dimension]:
    """Returns the dimensions of the whole artifact's state. Entries may each have their own name for one."""
    found: list[Dimension] = []
    for dimension in itertools.chain(*by_entry):
        if not (sides := tuple(side for side in dimension.sides if side[0] in state)):
            continue
        same = [own for own in found if not set(own.sides).isdisjoint(sides)]
        if any(own.high != dimension.high for own in same):
            raise Error(f"shapes gives state {sides[0][0]!r} two different ranges. Use one.")
        found = [own for own in found if own not in same]
        names = itertools.chain([dimension.name], (f"{dimension.name} {number}" for number in itertools.count(2)))
        name = same[0].name if same else next(name for name in names if all(name != own.name for own in found))
        sides = tuple(dict.fromkeys(itertools.chain(*(own.sides for own in same), sides)))
        found.append(replace(dimension, name=name, sides=sides, grows=True))
    counts = Counter(name for dimension in found for name, _ in dimension.sides)
    for name in (name for name, count in counts.items() if count > 1):
        raise Error(f"state {name!r} would grow along two axes. Give one of them a single size in `shapes`.")
    return found


def of_entry(
    own: Sequence[Dimension],
    of_state: Sequence[Dimension],
    declared: Declared,
    reads: Collection[str],
    feeds: Mapping[str, str],
) -> list[Dimension]:
    """`own` are the entry's ranges. It `reads` some of the state, and `feeds` some from its outputs."""
    grown = [x for x in of_state if any(name in reads or name in feeds for name, _ in x.sides)]
    chosen = []
    for dimension in own:
        followed = next((x for x in grown if not set(x.sides).isdisjoint(dimension.sides)), None)
        if not (sides := tuple(side for side in dimension.sides if side[0] not in reads)):
            continue
        if followed and followed.sides[0][0] in feeds and sides[0][1] == 0:
            raise Error(f"shapes gives a range for the batch of state {followed.sides[0][0]!r}. Give it one size.")
        is_taken = any(dimension.name == x.name for x in grown)
        name = f"{sides[0][0]}[{sides[0][1]}]" if is_taken else dimension.name
        chosen.append(replace(dimension, name=name, sides=sides, follows=followed.name if followed else ""))
    for dimension in grown:
        chosen = _with_follower(chosen, dimension, declared, reads, feeds)
    return [*chosen, *grown]


def _with_follower(
    chosen: list[Dimension], grown: Dimension, declared: Declared, reads: Collection[str], feeds: Mapping[str, str]
) -> list[Dimension]:
    """A decoder's mask covers the past and the new tokens. The model says so by naming its side as the new cache's."""
    outputs = (
        declared.outputs.get(feeds[name], [])[axis:][:1]
        for name, axis in grown.sides
        if name in feeds and name in reads
    )
    names = {side for own in outputs for side in own if isinstance(side, str) and side not in ("", "?")}
    names -= {declared.name_of(name, axis) for name, axis in grown.sides if name in reads}
    sides = [
        (name, axis)
        for name, own in declared.inputs.items()
        for axis, side in enumerate(own)
        if side in names and name not in reads
    ]
    if not sides:
        return chosen
    given = [own for own in chosen if not set(own.sides).isdisjoint(sides)]
    low, high = (given[0].low, given[0].high) if given else (0, grown.high)
    follower = Dimension(
        f"{sides[0][0]}[{sides[0][1]}]", low, high, tuple(sides), follows=grown.name, is_after_call=True
    )
    return [*(own for own in chosen if own not in given), follower]


def in_parts(dimensions: Sequence[Dimension], *, is_for_a_gpu: bool) -> Iterator[tuple[Dimension, ...]]:
    """Yields the dimensions of each variant. A range is cut where kernels shaped for its top would be slow."""
    is_a_decoder = any(dimension.grows for dimension in dimensions)

    def parts(dimension: Dimension) -> list[Dimension]:
        if dimension.grows or dimension.follows:
            return [dimension]
        tops, low, step = {dimension.high}, dimension.low, dimension.step
        # A GPU's grids and tiles are fixed. Only the first dimension is cut, or the variants would multiply.
        while (
            is_for_a_gpu and dimension is dimensions[0] and min(tops) // _GROWTH_ON_A_GPU >= max(2 * low, _LOWEST_TOP)
        ):
            tops.add(low + (min(tops) // _GROWTH_ON_A_GPU - low) // step * step)
        ordered = sorted(tops | {1} if is_a_decoder and low == 1 else tops)
        return [replace(dimension, low=after + step, high=top) for after, top in zip([low - step, *ordered], ordered)]

    return itertools.product(*map(parts, dimensions))


def shapes_with(
    dimensions: Sequence[Dimension], shapes: Mapping[str, Sequence[int]], declared: Declared, inputs: Collection[str]
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes with the room of each dimension, also for an input that only a follower's side left open."""
    rooms = {side: dimension.high for dimension in dimensions for side in dimension.sides}
    found = {
        name: tuple(rooms.get((name, axis), size) for axis, size in enumerate(own)) for name, own in shapes.items()
    }
    bound = {
        declared.name_of(name, axis): size
        for name, own in found.items()
        if name in declared.inputs
        for axis, size in enumerate(own)
    }
    for name in {name for own in dimensions for name, _ in own.sides if name in inputs} - found.keys():
        sizes = [
            rooms.get(
                (name, axis),
                side if isinstance(side, int) else bound.get(declared.name_of(name, axis), None if axis else 1),
            )
            for axis, side in enumerate(declared.inputs[name])
        ]
        if None not in sizes:  # otherwise the importer says which is open
            found[name] = tuple(size or 0 for size in sizes)
    return found
