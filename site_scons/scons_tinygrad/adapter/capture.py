"""Tracing a function into a TinyJit with one call, and calling the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad import Context, Tensor, TinyJit
from tinygrad.engine.jit import CapturedJit

# Until April 2026, a JIT is a list of runners and takes buffers. Given one of its own results, it may overwrite that
# while it still reads it.
IS_LEGACY = "jit_cache" in CapturedJit.__annotations__
_WITHHELD = "withheld"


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
        # In April 2026 a JIT made its graphs at once, and could then be unpickled only with all its memory.
        with Context(**flags, **({"JIT": 2} if IS_LEGACY else {})):
            jit(*inputs)
    finally:
        CapturedJit.__call__ = run
    if IS_LEGACY:
        jit.captured.free_intermediates()
    if names is not None:
        jit.captured.expected_names = list(names)
    return jit


def linear_field(jit: Any) -> str:
    """The attribute of what it captured that holds its calls, as they are pickled."""
    return "_linear" if hasattr(jit.captured, "_linear") else "linear"  # up to 0.13


def results(jit: Any) -> list[Tensor]:
    """Those that it returns, and then any that it withholds."""
    returned, withheld = jit.captured.ret, getattr(jit, "extras", {}).get(_WITHHELD, [])
    if isinstance(returned, Tensor):
        return [returned, *withheld]
    return [*(returned.values() if isinstance(returned, dict) else returned), *withheld]


def withhold_last_result(jit: Any) -> None:
    """It still computes that result, and returns what a JIT without it would."""
    *shown, last = results(jit)
    is_named = isinstance(jit.captured.ret, dict)
    jit.captured.ret = shown[0] if len(shown) == 1 else dict(zip(jit.captured.ret, shown)) if is_named else tuple(shown)
    jit.extras = getattr(jit, "extras", {}) | {_WITHHELD: [last]}


def input_order(jit: Any, names: Sequence[str]) -> list[str]:
    return [names[name] if isinstance(name, int) else name for name in jit.captured.expected_names]


def enqueue(jit: Any, inputs: Sequence[Tensor]) -> None:
    """Skips the JIT's own argument checks, which are slow and name no input."""
    handles = [tensor.uop.base.buffer if IS_LEGACY else tensor.uop.base for tensor in inputs]
    jit.captured(handles, {})
