"""The little that the writer needs beyond a Tensor's methods, in names that tinygrad documents."""

import contextlib
from typing import Any

import numpy as np
from tinygrad import Context, Tensor, TinyJit, dtypes

__all__ = ["Context", "Tensor", "TinyJit", "dtypes"]


def dtype_for(dtype: Any) -> Any:
    return getattr(dtypes, np.dtype(dtype).name)


def number(value: Any, dtype: Any, device: str) -> Tensor:
    return Tensor(value, device=device, dtype=dtype_for(dtype))


def own_copy(tensor: Tensor, device: str) -> Tensor:
    """Returns the same values, computed into a buffer that nothing else uses."""
    return Tensor.empty(tensor.shape, dtype=tensor.dtype, device=device).assign(tensor.to(device))


def count_up(count: int, device: str) -> Tensor:
    return Tensor.arange(count).to(device)


def without_images() -> Context:
    return Context(IMAGE=0)


def known_flags(flags: dict[str, int]) -> dict[str, int]:
    """Returns those that this tinygrad has."""
    known = {}
    for name, value in flags.items():
        with contextlib.suppress(KeyError), Context(**{name: value}):
            known[name] = value
    return known


def shift_left(x: Tensor, count: Tensor) -> Tensor:
    return _shifted(x, count, "lshift", "SHL")


def shift_right(x: Tensor, count: Tensor) -> Tensor:
    return _shifted(x, count, "rshift", "SHR")


def _shifted(x: Tensor, count: Tensor, method: str, op: str) -> Tensor:
    try:
        return getattr(x, method)(count)
    except AssertionError:  # up to 0.13 the methods take only unsigned numbers, and a count that is a Python integer
        x, count = x._broadcasted(count)
        return x._apply_uop(lambda left, right: left.alu(type(left.op)[op], right), count)
