"""The sizes that a variant's dimensions have in one call."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import Error
from .artifact import Dimension
from .manifest import SIZES, Check, Interface, TensorSpec, Trouble, counter_of

Sizes = dict[str, int]  # by the dimension's name


def callers_inputs(interface: Interface) -> list[TensorSpec]:
    """Leaves out the inputs that hold sizes, which the loader fills."""
    hidden = {SIZES, *(counter_of(dimension.name)[0] for dimension in interface.variant.growing)}
    return [spec for spec in interface.inputs if spec.name not in hidden]


def inputs_at(interface: Interface, sizes: Mapping[str, int]) -> list[TensorSpec]:
    """Returns the caller's inputs in their true shapes. A dimension that has no size counts as 0."""
    true = {side: sizes.get(own.name, 0) for own in interface.variant.dimensions for side in own.sides}
    return [
        replace(spec, shape=tuple(true.get((spec.name, axis), size) for axis, size in enumerate(spec.shape)))
        if spec.varying
        else spec
        for spec in callers_inputs(interface)
    ]


def of_shapes(interface: Interface, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
    """Returns the sizes of the dimensions that these inputs have. Raises an Error if one is not in its range."""
    sizes: Sizes = {}
    for dimension in interface.variant.dimensions:
        given = [(name, axis, shapes[name][axis]) for name, axis in dimension.sides if name in shapes]
        for name, axis, size in given:
            if sizes.setdefault(dimension.name, size) != size:
                raise Error(
                    f"input {name!r} has the size {size} along axis {axis}, and {given[0][0]!r} has {given[0][2]} "
                    "for the same dimension. Make them agree."
                )
            if size not in (range(dimension.high + 1) if dimension.grows else dimension.sizes):
                raise outside(interface, dimension, name, axis, size)
    return sizes


def as_inputs(interface: Interface, sizes: Mapping[str, int]) -> dict[str, list[int]]:
    """Returns the inputs that tell the kernels these sizes. State that has none here keeps its own."""
    variant = interface.variant
    numbers = {counter_of(own.name)[0]: [sizes[own.name]] for own in variant.growing if own.name in sizes}
    numbers = {name: own for name, own in numbers.items() if name in interface.state_inputs}
    return numbers | ({SIZES: [sizes[own.name] for own in variant.chosen]} if variant.chosen else {})


def in_words(sizes: range) -> str:
    return f"{sizes[0]} to {sizes[-1]}" + f" in steps of {sizes.step}" * (sizes.step > 1)


def outside(interface: Interface, dimension: Dimension, name: str, axis: int, size: int) -> Error:
    if size > dimension.high and (full := if_too_large(interface, dimension)):
        return Error(full)
    return Error(
        f"input {name!r} has the size {size} along axis {axis}, and it was built for {in_words(dimension.sizes)}. "
        "Cut or pad it, or widen that range in `shapes`."
    )


def if_too_large(interface: Interface, dimension: Dimension) -> str:
    """A mask that is longer than its cache has room for says that the cache is full. Returns that message, or none."""
    for grown in (own for own in interface.variant.growing if own.name == dimension.follows):
        if dimension.is_after_call and dimension.high >= grown.high:
            return Check(grown.sides[0][0], Trouble.FULL, grown.high).complaint
    return ""


def chosen(interface: Interface, share: float, of_state: Mapping[str, int] | None = None) -> Sizes | None:
    """Returns sizes that lie a `share` of the way up their ranges, or less far if the state has no room for that.

    `of_state` has those that the state has come to. It returns None if that leaves no room for any call.
    """
    variant, fixed = interface.variant, of_state or {}
    sizes = {
        own.name: fixed.get(own.name, own.sizes[round((len(own.sizes) - 1) * share)]) for own in variant.dimensions
    }
    least = {own.name: 0 if own.grows else own.low for own in variant.dimensions if own.name not in fixed}
    steps = {own.name: own.step for own in variant.dimensions}

    def after(dimension: Dimension) -> int:
        return sum(sizes.get(name, 1) * times for name, times in dimension.next_size)

    for grown in variant.growing:
        for name, times in sorted(grown.next_size, key=lambda term: term[0] != grown.name):
            if name in least and times > 0 and after(grown) > grown.high:
                lower = (grown.high - after(grown)) // (times * steps[name]) * steps[name]
                sizes[name] = max(sizes[name] + lower, least[name])
        if after(grown) > grown.high:
            return None
        for own in (own for own in variant.chosen if own.follows == grown.name):
            if not own.is_after_call or grown.next_size:
                sizes[own.name] = after(grown) if own.is_after_call else sizes[grown.name]
    return sizes if all(sizes[own.name] in own.sizes for own in variant.chosen) else None
