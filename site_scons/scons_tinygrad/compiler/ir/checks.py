"""What a model's results depend on and only a run can tell. The loader makes an error of one that fails."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator

from ...formats.manifest import Check, Trouble
from . import integers, tensors
from .combiner import Combiner
from .graph import Value, current_origins

Checks = list[tuple[Check, Value]]  # each with one truth value, which is set if it fails
_collected: contextvars.ContextVar[Checks] = contextvars.ContextVar("checks")


@contextlib.contextmanager
def collecting() -> Iterator[Checks]:
    found: Checks = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def add(checks: Iterable[tuple[Check, Value]]) -> None:
    _collected.get().extend(checks)


@contextlib.contextmanager
def only_if(counts: Value) -> Iterator[None]:
    """For a branch or an iteration whose results may be dropped."""
    with collecting() as inner:
        yield
    add((check, counts.select(fails, False)) for check, fails in inner)


def fail_if(fails: Value, trouble: Trouble = Trouble.SHAPE, capacity: int | None = None) -> None:
    if integers.one(fails).exact != 0:
        fail_for(current_origins()[0], fails, trouble, capacity)


def fail_for(name: str, fails: Value, trouble: Trouble, capacity: int | None = None) -> None:
    if integers.one(fails).exact != 0:
        add([(Check(name, trouble.value, capacity), tensors.reshape(fails, ()))])


def fail_unless_in_range(is_valid: Value) -> None:
    """Adds a check that fails if any of the flags is false. There is one for each of the current node's indices."""
    if is_valid.data is None or not is_valid.data.all():
        # Not through `fail_if`, whose proofs are for sizes and take it that no integer wraps around.
        fails = tensors.reshape(tensors.reduce(~is_valid, Combiner.MAXIMUM, range(is_valid.rank)), ())
        add([(Check(current_origins()[0], Trouble.INDEX.value), fails)])


@contextlib.contextmanager
def without_indices() -> Iterator[None]:
    """Drops the checks of indices that are added inside, for a caller who checks those in another way."""
    with collecting() as inner:
        yield
    add((check, fails) for check, fails in inner if check.trouble != Trouble.INDEX)
