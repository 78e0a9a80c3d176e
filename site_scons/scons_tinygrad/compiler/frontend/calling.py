"""Calls an operator's definition with a node's inputs and attributes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from .. import ops
from ..ir import dtypes, integers
from ..ir.dtypes import FLOAT, HALF, NeedsFixedLength, NotConstant
from ..ir.graph import Value
from ..ir.ragged import Ragged, TensorList

Item = Value | Ragged | TensorList
Items = Sequence[Item | None]

_TAKING_ANY_TYPE = ("Identity", "Shape", "Size", "DequantizeLinear", "GatherBlockQuantized")
_PICKING = ("Gather", "Slice", "Split")  # from a shape, they may pick only sizes that are known


def call(
    definition: ops.Definition, inputs: Items, attributes: Mapping[str, Any], context: Mapping[str, Any]
) -> list[Any]:
    """`context` has what a definition may ask for besides the node's attributes."""
    keywords = ops.attributes.to_be_read(definition.name, attributes)
    keywords |= {name: value for name, value in context.items() if name in definition.parameters}
    given = [integers.simplified(x) if _is_setting(definition, place, x) else x for place, x in enumerate(inputs)]  # type: ignore[arg-type]
    while given and given[-1] is None:
        given.pop()

    def plain(*values: Any, **changed: Any) -> Any:
        return _with_plain_values(definition, values, keywords | changed)

    varying = [x for place, x in enumerate(given) if _is_setting(definition, place, x) and x.data is None]  # type: ignore[union-attr]
    is_ragged = any(isinstance(x, Ragged) for x in given) and not definition.takes_ragged
    if (rule := definition.ragged_rule) and (is_ragged or varying):
        wanted = inspect.signature(rule).parameters
        found = rule(
            plain, *given, **{name: value for name, value in {**context, **keywords}.items() if name in wanted}
        )
    elif is_ragged:
        raise NeedsFixedLength("is given a tensor whose length depends on the data")
    else:
        found = plain(*given)
    results = list(found) if isinstance(found, Sequence) else [found]
    if definition.name in _PICKING:
        return [integers.simplified(x) if isinstance(x, Value) else x for x in results]
    return results


def _is_setting(definition: ops.Definition, place: int, x: Item | None) -> bool:
    return isinstance(x, Value) and definition.is_fixed(place)


def _with_plain_values(definition: ops.Definition, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if definition.name not in _TAKING_ANY_TYPE:
        for value in (x for x in inputs if isinstance(x, Value)):
            dtypes.require(value.dtype)
    arguments: list[Any] = list(widened(inputs) if definition.in_float32 else inputs)
    for place, value in enumerate(arguments):
        if definition.is_fixed(place) and isinstance(value, Value | Ragged):
            if isinstance(value, Ragged) or value.data is None:
                raise NotConstant(value)
            arguments[place] = value.array().tolist()
    found = definition.function(*arguments, **keywords)
    if not definition.in_float32:
        return found
    return narrowed(found, inputs) if isinstance(found, Sequence) else narrowed([found], inputs)[0]


def widened(inputs: Items) -> Items:
    return [_converted(x, HALF, FLOAT) for x in inputs]


def narrowed(results: Items, inputs: Items) -> Items:
    floats = (x.dtype for x in inputs if isinstance(x, Value | Ragged) and x.dtype.kind == "f")
    return [_converted(x, FLOAT, HALF) for x in results] if next(floats, FLOAT) == HALF else results


def _converted(x: Item | None, old: Any, new: Any) -> Item | None:
    if isinstance(x, Ragged) and x.dtype == old:
        return Ragged(x.padded.convert(new), x.lengths)
    return x.convert(new) if isinstance(x, Value) and x.dtype == old else x
