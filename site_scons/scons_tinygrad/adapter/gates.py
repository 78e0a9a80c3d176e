"""Keeps tinygrad's kernels from reading outside a tensor of indices.

A padded or joined lookup is a gated load whose address comes from another gated load. tinygrad simplifies an address
on the assumption that its gate is open, and so drops the inner gate. But the inner load runs either way.
"""

import functools
from types import FunctionType
from typing import Any

from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.symbolic import uop_given_valid


def _unless_it_loads(valid: UOp, uop: UOp, *arguments: Any, simplify: Any, load: Ops, **options: Any) -> UOp:
    """Runs among tinygrad's globals, so it names none."""
    return uop if uop.op_in_backward_slice_with_self(load) else simplify(valid, uop, *arguments, **options)


@functools.cache
def keep_inner_gates() -> None:
    """Replaces the function's code and not its name, since tinygrad's rules hold copies of their globals."""
    original = FunctionType(uop_given_valid.__code__, uop_given_valid.__globals__, None, uop_given_valid.__defaults__)
    uop_given_valid.__code__, uop_given_valid.__defaults__ = _unless_it_loads.__code__, None
    uop_given_valid.__kwdefaults__ = {"simplify": original, "load": Ops.INDEX}
