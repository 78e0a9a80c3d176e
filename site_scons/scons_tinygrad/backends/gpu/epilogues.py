"""Rules by which a product takes over the work that follows it. Each returns the new products, or None."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.extents import Extent
from ...compiler.passes.fuse import MAX_COST, MAX_OPERANDS
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View, merged
from .fragments import FRAGMENT
from .maps import Map
from .product import SECOND_SUMS, Columns, Product
from .results import Results

_MOST_RESULTS = 6


class _Selection(NamedTuple):
    """Says which of a product's columns a map reads, as `Columns` does. It has a start for each of its views."""

    starts: tuple[int, ...]
    run: int
    period: int
    columns: int


def are_alike(first: Product, second: Product) -> bool:
    """Returns whether two products read the same rows, and weights of the same kind."""
    ours, theirs = (
        (own.kind, own.dtype, own.left.formula.views, own.left.axes, own.norm, own.rights[0].are_in_panels)
        for own in (first, second)
    )
    return ours == theirs


def followed_by(product: Product, maps: Sequence[Map]) -> list[Product] | None:
    """Computes maps in place of the product's own result. Each may read a column, or two as a rotation does."""
    (right,), groups = product.rights, defaultdict[_Selection, list[Results]](list)
    if any(right[1:]):
        return None
    for own in maps:
        if not (found := _as_results(product.results[0], own)):
            return None
        groups[found[0]].append(found[1])
    repeats_work = sum(len(own.starts) * own.columns for own in groups) > product.sizes[2]
    if repeats_work or len(maps) > _MOST_RESULTS or not all(_can_be_read(own, product) for own in groups):
        return None
    return [
        replace(
            product,
            rights=tuple(Columns(right.source, start, own.run, own.period) for start in own.starts),
            results=tuple(results),
        )
        for own, results in groups.items()
    ]


def _can_be_read(selection: _Selection, product: Product) -> bool:
    """Only weights in panels can be read a column at a time. Others must suit a tile that a pair can share."""
    if product.end and len(selection.starts) > 1:
        return False
    columns, sizes = 2 * FRAGMENT // len(selection.starts), (*selection.starts, selection.run, selection.period)
    return product.rights[0].are_in_panels or not any(size % columns for size in sizes)


def _as_results(first: Results, own: Map) -> tuple[_Selection, Results] | None:
    source, (_, rows, columns) = first.output, first.sizes
    numbered = View.new(source.shape, source.dtype)  # an element's offset is row * columns + column
    reads = sorted({view for view in own.views_read() if view.storage is source.storage}, key=lambda view: view.offset)
    places = [view.carried_over(source, numbered) for view in reads]
    if len(reads) not in (1, 2) or not all(places) or not {*reads} <= {*own.formula.operands} or first.condition:
        return None
    place, *others = filter(None, places)
    order, starts = place.order, tuple(sorted(view.offset for view in (place, *others)))
    if starts[-1] >= columns or any(other.strides != place.strides for other in others):
        return None
    place = place.permute(order)
    column_axes = sum(0 < stride < columns for stride in place.strides)
    down, across = (merged(place.shape[part], place.strides[part]) for part in _parts(len(order) - column_axes))
    if across and across[-1][1] > 1:
        across.append((1, 1))
    is_by_row = down == merged([rows], [columns]) and 1 <= len(across) <= 2
    if not is_by_row or starts[-1] + sum((size - 1) * stride for size, stride in across) >= columns:
        return None
    run, period = (across[1][0], across[0][1]) if len(across) == 2 else (0, 0)
    formulas: dict[View | None, Formula] = {read: first.formula.arranged(_picked_by(read, source)) for read in reads}
    later = max(zip(reads, filter(None, places)), key=lambda pair: pair[1].offset)[0]
    if len(reads) == 2:
        formulas[later] = _of_second_sums(formulas[later], later.shape)
    whole = own._replace(formula=own.formula.replacing(formulas)).arranged(operator.methodcaller("permute", order))
    results = _checked(whole, column_axes, first)
    return results and (_Selection(starts, run, period, results.sizes[2]), results)


def _parts(boundary: int) -> tuple[slice, slice]:
    return slice(boundary), slice(boundary, None)


def _picked_by(view: View, source: View) -> Callable[[View], View]:
    """Whether `carried_over` succeeds does not depend on its target."""
    return lambda target: view.carried_over(source, target) or target


def _of_second_sums(formula: Formula, shape: tuple[int, ...]) -> Formula:
    return replace(formula, views=tuple(view or SECOND_SUMS.broadcast(shape) for view in formula.views))


def _is_too_long(formula: Formula) -> bool:
    return formula.work > MAX_COST or len(formula.views) > MAX_OPERANDS


def _checked(own: Map, column_axes: int, before: Results) -> Results | None:
    """Returns a map as a product's results, if it needs the same rows and is quick to compute and to store there."""
    results, varying = Results(own.output, own.formula, 0, column_axes, own.condition), own.condition
    if _is_too_long(own.formula) or abs(own.output.strides[-1]) > 2:
        return None
    if varying and any(any(view.strides[-column_axes:]) for view in varying.operands):
        return None
    if _needed(results) == _needed(before):
        return results
    # A cache takes only the rows that the product has computed.
    rows = before.output.shape[: -before.column_axes]
    long_axes = [axis for axis, size in enumerate(own.output.shape[:-column_axes]) if size > 1]
    has_same_rows = [own.output.shape[axis] for axis in long_axes] == [size for size in rows if size > 1]
    if not (varying and has_same_rows and all(axis < len(rows) for axis in before.output.extents)):
        return None
    old_axes = (axis for axis, size in enumerate(rows) if size > 1)
    extents = {new: before.output.extents[old] for new, old in zip(long_axes, old_axes) if old in before.output.extents}
    return results._replace(output=own.output.needing(extents))


def _needed(results: Results) -> list[tuple[int, int, Extent]]:
    """Returns, for each axis that is not needed whole, its size and the number of rows before it, with its extent."""
    shape, found, outer = results.output.shape, [], 1
    for axis, size in enumerate(shape):
        if axis in results.output.extents and size > 1:
            found.append((outer, size, results.output.extents[axis]))
        outer *= size
    return found


def with_quantised_copy(product: Product, own: Map) -> list[Product] | None:
    """Has a product of bytes store its float32 result, as for a residual, and also what a map makes of each element."""
    first, *others = product.results
    reads = {view for view in own.views_read() if view.storage is first.output.storage}  # none, if it holds indices
    if others or len(reads) != 1 or own.condition or first.condition or own.output.extents or first.output.extents:
        return None
    (read,) = reads
    is_whole = read in own.formula.operands and read.is_all_of_its_storage and first.output.is_all_of_its_storage
    if not (is_whole and read.dtype == FLOAT and first.output.carried_over(read, read)):
        return None
    moved = own.arranged(_picked_by(first.output, read))
    (stored,) = {view for view in moved.formula.operands if view.storage is read.storage}
    formula = moved.formula.replacing({stored: first.formula})
    if _is_too_long(formula) or moved.output.strides[-1] != 1:
        return None
    return [replace(product, results=(first, first._replace(output=moved.output, formula=formula)))]


def paired(gate: Product, other: Product) -> list[Product] | None:
    """Computes two products side by side, if the second one's formula reads each result of the first in its place."""
    source, results = gate.results[0].output, other.results[0]
    reads = {view for view in other.views_read() if view.storage is source.storage}
    if (
        not are_alike(gate, other)
        or len(other.rights) + len(other.results) + len(reads) > 3
        or gate.sizes != other.sizes
        or gate.end
        or other.end
    ):
        return None
    if not (found := [view for view in results.formula.operands if view in reads]) or gate.results[0].condition:
        return None
    place = found[0].carried_over(source, View.new(source.shape, source.dtype))
    if (
        not place
        or merged(place.shape, place.strides) != [(source.size, 1)]
        or _needed(results) != _needed(gate.results[0])
    ):
        return None
    first = gate.results[0].formula.arranged(_picked_by(found[0], source))
    formula = _of_second_sums(results.formula, results.output.shape).replacing({found[0]: first})
    if _is_too_long(formula):
        return None
    return [replace(other, rights=gate.rights + other.rights, results=(results._replace(formula=formula),))]


def redirected(products: Sequence[Product], copy: Map) -> list[Product] | None:
    """Has products store their results in a cache, and not in the memory from which a map would append them to it."""
    if not (copy.condition and copy.formula.only_reads and (source := copy.formula.operands[0]).is_all_of_its_storage):
        return None
    found = []
    for product in products:
        results = list(product.results)
        for number, own in enumerate(results):
            if own.output.storage is source.storage:
                if own.condition or not own.output.carried_over(source, source):
                    return None
                moved = copy.arranged(_picked_by(own.output, source))._replace(formula=own.formula)
                if not (checked := _checked(moved, own.column_axes, own)):
                    return None
                results[number] = checked
        found.append(replace(product, results=tuple(results)))
    return found
