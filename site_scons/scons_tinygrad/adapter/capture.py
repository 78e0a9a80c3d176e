"""Tracing a function into a TinyJit with one call, and calling the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad import Context, Tensor, TinyJit
from tinygrad.engine.jit import CapturedJit


def capture(
    function: Callable[..., Any], inputs: Sequence[Tensor], names: Sequence[str] | None, flags: Mapping[str, int]
) -> Any:
    """`names`, sorted, make it a JIT that is called by keyword. `flags` are tinygrad's, for the trace alone."""
    jit = TinyJit(function, prune=True)
    jit.cnt = 1
    run = CapturedJit.__call__
    # Never running it leaves scratch memory and outputs unallocated, and so out of the pickle.
    CapturedJit.__call__ = lambda self, *_: self.ret
    try:
        with Context(**flags):
            jit(*inputs)
    finally:
        CapturedJit.__call__ = run
    if names is not None:
        jit.captured.expected_names = list(names)
    return jit


def linear_field(jit: Any) -> str:
    """Returns the attribute of what it captured that holds its calls, as they are pickled."""
    return "_linear" if hasattr(jit.captured, "_linear") else "linear"  # until the middle of July 2026


def input_order(jit: Any, names: Sequence[str]) -> list[str]:
    return [names[name] if isinstance(name, int) else name for name in jit.captured.expected_names]


def enqueue(jit: Any, inputs: Sequence[Tensor]) -> None:
    """Skips the JIT's own argument checks, which are slow and name no input."""
    jit.captured([tensor.uop.base for tensor in inputs], {})
