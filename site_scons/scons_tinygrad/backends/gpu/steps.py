"""The work of a graph in order, before its kernels are written."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...compiler.ir.extents import Need
from ...compiler.plan.calls import KernelCall
from ...compiler.plan.views import Storage, View
from .gpu import Gpu
from .maps import Map, map_elements
from .multiplying import multiply
from .opencl.gpu import MOST_OPERANDS, OpenClGpu
from .opencl.products import multiply as in_registers
from .product import Product

Work = Map | Product | KernelCall
_MOST_MAPS = 8  # in one launch


@dataclass(eq=False)
class Step:
    """Holds one map, the products of one launch, or calls that must stay together."""

    work: tuple[Work, ...]
    origins: tuple[str, ...]

    @functools.cached_property
    def outputs(self) -> list[View]:
        found = list[View]()
        for own in self.work:
            if isinstance(own, KernelCall):
                found += [own.operands[place] for place in own.written]
            else:
                found += [own.output] if isinstance(own, Map) else [results.output for results in own.results]
        return found

    @functools.cached_property
    def written(self) -> set[Storage]:
        return {view.storage for view in self.outputs}

    @functools.cached_property
    def read(self) -> set[Storage]:
        """Returns the memory that it reads. A finished call counts as reading all that it touches."""
        views = [view for own in self.work for view in (own.views if isinstance(own, KernelCall) else own.views_read())]
        indices = [pick.indices for view in (*views, *self.outputs) for pick in view.picks]
        lengths = [length for view in self.outputs for length in Need(view.extents).lengths]
        while nested := [pick.indices for view in indices for pick in view.picks]:
            views, indices = views + indices, nested
        return {view.storage for view in (*views, *indices, *lengths)}

    def must_follow(self, earlier: "Step") -> bool:
        """Maps and products that write to the same memory write different parts of it, so they need no order."""
        return not (self.read.isdisjoint(earlier.written) and self.written.isdisjoint(earlier.read))


def joined_origins(origins: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in origins for name in names))


def _can_share_a_launch(maps: Sequence[Step], gpu: Gpu) -> bool:
    if not isinstance(gpu, OpenClGpu):
        return len(maps) <= _MOST_MAPS
    # A storage is several operands if it is read at several offsets.
    views = (view for step in maps for own in step.work if isinstance(own, Map) for view in own.views_read())
    return len(maps) <= _MOST_MAPS and len([*views]) + sum(len(step.read) + 1 for step in maps) <= MOST_OPERANDS


def calls_of(steps: Sequence[Step], gpu: Gpu) -> Iterator[KernelCall]:
    """Writes the kernels. Maps wait until they are needed, so that several share a launch."""
    waiting: list[Step] = []

    def launch_of_maps() -> KernelCall:
        maps = [own for step in waiting for own in step.work if isinstance(own, Map)]
        return replace(map_elements(maps, gpu), origins=joined_origins(step.origins for step in waiting))

    for step in steps:
        is_map = isinstance(step.work[0], Map)
        if (is_map and waiting and not _can_share_a_launch([*waiting, step], gpu)) or any(
            map(step.must_follow, waiting)
        ):
            yield launch_of_maps()
            waiting = []
        if is_map:
            waiting.append(step)
        elif products := [own for own in step.work if isinstance(own, Product)]:
            call = in_registers(products[0], gpu) if isinstance(gpu, OpenClGpu) else multiply(products, gpu)
            yield replace(call, origins=step.origins)
        else:
            yield from (own for own in step.work if isinstance(own, KernelCall))
    if waiting:
        yield launch_of_maps()
