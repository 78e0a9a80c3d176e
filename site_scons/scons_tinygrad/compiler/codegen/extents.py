"""The code with which a kernel reads how much of a padded tensor a call needs."""

from collections.abc import Callable

from ..ir.extents import Extent
from ..plan.views import View
from .builder import Builder
from .expr import Expr, Name, maximum, minimum, rounded_up


def declare_size(code: Builder, name: str, extent: Extent, room: int, read: Callable[[View], Expr]) -> Name:
    """Declares a size from 0 to `room`. `read` gives the number in a view, which may be any if a check has failed."""
    size = code.let(name, 0)
    for term in extent.terms:
        with code.block():
            length = code.let("length", read(term.length), "i64")
            # No more than fills the room, so that it cannot overflow when it is multiplied.
            code.assign(length, minimum(maximum(length, 0), (room + abs(term.plus)) * term.per))
            code.assign(length, rounded_up(length * term.times, term.per) + term.plus)
            code.assign(size, maximum(size, minimum(length, room)))
    return size
