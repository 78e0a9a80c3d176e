"""Runs the float model over the calibration frames, and works out the forms that each layer can take."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from onnx import NodeProto

from .. import events
from ..formats.onnx_order import name_of
from ..verify.recording import spread
from . import forms, layers, observing
from .forms import Form
from .frames import Frame
from .layers import Constants, Product
from .observing import Observed
from .rounding import MOST_CHANNELS
from .stand_in import StandIn, shape_name

_SAMPLED_ELEMENTS = 1 << 27  # of all the layers' inputs together, for the correlations of their channels
_ROWS_FOR_A_CHANNEL, _FEWEST_ROWS = 4, 1024
_LEAST_DEPTH = 4  # of a run of bytes that an integer instruction sums
_LEAST_WEIGHTS = 1024  # fewer are not worth their scales, unless the model has no more


class InParallel(Protocol):
    """As `map` does, on the cores that are free. The results are the same on any number of them."""

    def __call__(self, work: Callable[[Any], Any], items: Iterable[Any], /) -> Iterator[Any]: ...


@dataclass(frozen=True)
class Layer:
    nodes: list[str]
    work: float  # its multiplications or, if only weights are quantised, its weights
    forms: list[Form]  # from the lowest precision up. After the last comes the model's own


class _Seen(NamedTuple):
    earlier: Observed | None
    later: Observed | None


@dataclass(frozen=True)
class Calibration:
    stand_in: StandIn
    constants: Constants
    frames: Sequence[Frame]
    in_parallel: InParallel

    def in_integers(self, products: Sequence[Product]) -> list[Layer]:
        groups = layers.grouped([own for own in products if _suits_integers(own)])
        work = self._multiplications([own.node for group in groups for own in group])

        def layer(item: tuple[list[Product], _Seen]) -> Layer | None:
            group, (earlier, later) = item
            if not (earlier and later and earlier.is_finite and later.is_finite):
                return None
            form = forms.in_integers(group, self.constants, earlier, later)
            return Layer([own.name for own in group], sum(work[own.result] for own in group), [form])

        return self._layers(layer, list(zip(groups, self._observed(groups, finds_tails=True))))

    def with_small_weights(self, products: Sequence[Product], bits: int) -> list[Layer]:
        suited = [own for own in products if own.is_conv or forms.fits_blocks(own)]
        groups = layers.grouped([own for own in suited if math.prod(own.shape) >= _LEAST_WEIGHTS] or suited)

        def layer(item: tuple[list[Product], _Seen]) -> Layer:
            group, (seen, _) = item
            sizes = {own.weights: math.prod(own.shape) for own in group}
            found = forms.with_small_weights(group, self.constants, seen, sorted({bits, 8}))
            return Layer([own.name for own in group], sum(sizes.values()), found)

        return self._layers(layer, list(zip(groups, self._observed(groups, finds_tails=False))))

    def in_halves(self, nodes: Sequence[NodeProto]) -> list[Layer]:
        work = self._multiplications(nodes)
        return [Layer([name_of(node)], work[node.output[0]], [forms.in_halves(node)]) for node in nodes]

    def _layers(self, make: Callable[[Any], Layer | None], items: Sequence[Any]) -> list[Layer]:
        found = []
        for number, layer in enumerate(self.in_parallel(make, items)):
            events.now_and_then(f"quantising layer {number + 1} of {len(items)}")
            found += [layer] if layer else []
        return found

    def _multiplications(self, nodes: Sequence[NodeProto]) -> dict[str, float]:
        """Counts them in one frame, by the name of each node's result."""
        call = self.stand_in.opened({}, shapes=[name for node in nodes for name in (*node.input[:2], node.output[0])])
        results = self.frames[0].through(call)

        def count(node: NodeProto) -> float:
            left, right, result = (results[shape_name(name)].tolist() for name in (*node.input[:2], node.output[0]))
            if node.op_type.startswith("Conv"):
                return math.prod(result if node.op_type == "Conv" else left) * math.prod(right[1:])
            if node.op_type == "MatMul":
                return math.prod(result) * left[-1]
            return math.sqrt(math.prod([*left, *right, *result]))  # each side of a product is in two of its tensors

        return {node.output[0]: max(count(node), 1) for node in nodes}

    def _observed(self, groups: Sequence[Sequence[Product]], *, finds_tails: bool) -> list[_Seen]:
        """With `finds_tails`, a third of the frames are watched after the rest, and beside the ranges of those."""
        watched = [[own for own in group if not (own.is_gather or own.is_nested)] for group in groups]
        operands = [list(dict.fromkeys(own.operand for own in group)) for group in watched]
        nothing: list[Observed | None] = [None] * len(groups)
        if not (self.frames and any(operands)):
            return list(map(_Seen, nothing, nothing))
        call = self.stand_in.opened({}, [name for own in operands for name, _ in own])
        rows = _rows_to_sample(watched, [len(self.frames) * len(own) for own in operands])

        def over(numbers: Sequence[int], earlier: Sequence[Observed | None], before: int) -> list[Observed | None]:
            def of_frame(number: int) -> list[list[Observed]]:
                tensors = self.frames[number].through(call)
                return [
                    [observing.observed(tensors[name], axis, count, number, ranges) for name, axis in own]
                    for own, count, ranges in zip(operands, rows, earlier)
                ]

            totals = list(nothing)
            for done, found in enumerate(self.in_parallel(of_frame, numbers), start=before + 1):
                events.now_and_then(f"calibrating on frame {done} of {len(self.frames)}")
                for place, own in ((place, own) for place, of_layer in enumerate(found) for own in of_layer):
                    totals[place] = observing.joined(totals[place], own)
            return totals

        last = _last_third(len(self.frames)) if finds_tails else []
        first = over([number for number in range(len(self.frames)) if number not in last], nothing, 0)
        return list(map(_Seen, first, over(last, first, len(self.frames) - len(last))))


def _last_third(count: int) -> list[int]:
    """Takes every third of twelve stretches, since a frame's neighbours would show nothing new."""
    stretches = min(count, 12)
    return spread([number for number in range(count) if number * stretches // count % 3 == 2], 32)


def _rows_to_sample(groups: Sequence[Sequence[Product]], tensors: Sequence[int]) -> list[int]:
    """Returns how many to take from each of a layer's `tensors`."""
    channels = [max((own.shape[1] for own in group if own.groups == 1), default=0) for group in groups]
    channels = [own if own <= MOST_CHANNELS else 0 for own in channels]
    wanted = [max(_ROWS_FOR_A_CHANNEL * own, _FEWEST_ROWS) if own else 0 for own in channels]
    share = min(_SAMPLED_ELEMENTS / max(sum(rows * own for rows, own in zip(wanted, channels)), 1), 1)
    return [math.ceil(rows * share / max(count, 1)) for rows, count in zip(wanted, tensors)]


def _suits_integers(product: Product) -> bool:
    """Where the kernels could only multiply in floats, a quantiser would add error and save nothing."""
    if product.is_gather or product.is_nested:
        return False
    is_depthwise = product.groups == product.shape[0] > 1 and product.shape[1] == 1
    return is_depthwise or max(product.shape[1], product.shape[-1]) >= _LEAST_DEPTH
