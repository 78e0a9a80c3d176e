"""Merges the steps around a transformer's products, so that they take fewer launches. epilogues.py has the rules."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.levels import is_byte
from ...compiler.plan.views import Storage
from . import epilogues
from .maps import Map
from .product import Product
from .steps import Step, joined_origins

_FARTHEST = 48  # steps between two that are merged
_MOST_PRODUCTS = 4  # in one launch


class _Schedule:
    def __init__(self, steps: Sequence[Step], kept: Collection[Storage]) -> None:
        self.steps, self._kept = list(steps), kept
        self._readers, self._writers = defaultdict[Storage, list[Step]](list), defaultdict[Storage, list[Step]](list)
        self.gone: set[Step] = set()
        for step in steps:
            self._note(step)

    def _note(self, step: Step) -> None:
        for users, storages in ((self._readers, step.read), (self._writers, step.written)):
            for storage in storages:
                users[storage].append(step)

    def readers(self, storage: Storage) -> list[Step]:
        return [step for step in self._readers[storage] if step not in self.gone]

    def is_only_between(self, writer: Step, storage: Storage) -> bool:
        """Returns whether nothing but this step writes some memory, and nothing but other steps reads it."""
        return storage not in self._kept and {*self._writers[storage]} - self.gone == {writer}

    def merge(self, members: Sequence[Step], products: Sequence[Product] | None) -> Step | None:
        """Puts one step in the place of several, unless another step must come between them."""
        if not products:
            return None
        places = sorted(map(self.steps.index, members))
        span = self.steps[places[0] : places[-1] + 1]
        merged = Step(tuple(products), joined_origins(step.origins for step in span if step in members))
        # What a member stored may be gone now, so nothing must be left that reads it.
        if len(span) > _FARTHEST or any(merged.read & own.written for own in (merged, *members)):
            return None
        before, after, passed = list[Step](), list[Step](), list[Step]()
        for step in span:
            if step not in members:
                (after if any(map(step.must_follow, passed + after)) else before).append(step)
            elif any(map(step.must_follow, after)):
                return None
            else:
                passed.append(step)
        self.steps[places[0] : places[-1] + 1] = [*before, merged, *after]
        self.gone.update(members)
        self._note(merged)
        return merged


def merged_steps(steps: Sequence[Step], kept: Collection[Storage]) -> list[Step]:
    """`kept` is the memory that something other than these steps may read."""
    schedule = _Schedule(steps, kept)
    for rule in (_take_in_maps, _take_in_maps, _pair_with_gate, _write_to_caches, _share_launch):
        for step in list(schedule.steps):
            if step not in schedule.gone and _products(step):
                rule(schedule, step)
    for step in list(schedule.steps):
        _quantise_as_it_stores(schedule, step)
    return schedule.steps


def _products(step: Step) -> list[Product]:
    """Returns the step's products if they multiply stored rows by weights on tensor cores."""
    return [
        own
        for own in step.work
        if isinstance(own, Product) and own.dtype != FLOAT and own.left.axes[0] == 0 and own.left.formula.only_reads
    ]


def _only_readers(schedule: _Schedule, step: Step) -> list[Step]:
    """Returns the readers of a plain product's result, if that is memory of its own."""
    product, *others = _products(step)
    output = product.results[0].output
    is_plain = not others and len(product.results) == len(product.rights) == 1 and output.is_all_of_its_storage
    return schedule.readers(output.storage) if is_plain and schedule.is_only_between(step, output.storage) else []


def _take_in_maps(schedule: _Schedule, step: Step) -> None:
    readers = _only_readers(schedule, step)
    maps = [own for reader in readers for own in reader.work if isinstance(own, Map)]
    if readers and len(maps) == len(readers):
        schedule.merge([step, *readers], epilogues.followed_by(_products(step)[0], maps))


def _pair_with_gate(schedule: _Schedule, step: Step) -> None:
    readers = _only_readers(schedule, step)
    if len(readers) == 1 and len(others := _products(readers[0])) == 1:
        schedule.merge([step, *readers], epilogues.paired(_products(step)[0], others[0]))


def _write_to_caches(schedule: _Schedule, step: Step) -> None:
    for storage in dict.fromkeys(view.storage for view in step.outputs):
        readers = schedule.readers(storage)
        if (
            len(readers) == 1
            and isinstance(copy := readers[0].work[0], Map)
            and schedule.is_only_between(step, storage)
        ):
            step = schedule.merge([step, *readers], epilogues.redirected(_products(step), copy)) or step


def _share_launch(schedule: _Schedule, step: Step) -> None:
    for other in schedule.readers(_products(step)[0].left.formula.operands[0].storage):
        ours, theirs = _products(step), _products(other)
        is_free = other is not step and other not in schedule.gone and len(ours + theirs) <= _MOST_PRODUCTS
        if is_free and theirs and epilogues.are_alike(ours[0], theirs[0]):
            step = schedule.merge([step, other], ours + theirs) or step


def _quantise_as_it_stores(schedule: _Schedule, step: Step) -> None:
    product, *others = step.work
    if others or not isinstance(product, Product) or not is_byte(product.dtype):
        return
    if not schedule.is_only_between(step, storage := step.outputs[0].storage):
        return
    for reader in schedule.readers(storage):
        if isinstance(own := reader.work[0], Map) and is_byte(own.output.dtype):
            schedule.merge([step, reader], epilogues.with_quantised_copy(product, own))
            return
