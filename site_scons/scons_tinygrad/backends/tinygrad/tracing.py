"""Records a function of Tensors as a TinyJit that is called the way openpilot calls one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...adapter import capture, tensors
from ...formats.manifest import Interface


@dataclass(frozen=True)
class Traced:
    jit: Any
    arguments: dict[str, Any]  # the Tensors that it was traced with, in its own order


def arguments_for(interface: Interface, *, by_keyword: bool) -> dict[str, Any]:
    specs = interface.without_empty().inputs
    return {
        spec.name: tensors.from_numpy(np.zeros(spec.shape, spec.dtype), spec.device)
        for spec in (sorted(specs, key=lambda spec: spec.name) if by_keyword else specs)
    }


def returned(results: dict[str, Any], *, by_keyword: bool) -> Any:
    """Several results come back as a dict from a JIT that is called by keyword, and else as a tuple."""
    if len(results) == 1:
        return next(iter(results.values()))
    return results if by_keyword else tuple(results.values())


def trace(
    function: Callable[[dict[str, Any]], dict[str, Any]],
    interface: Interface,
    device: str,
    *,
    by_keyword: bool,
    flags: Mapping[str, int] | None = None,
) -> Traced:
    arguments = arguments_for(interface, by_keyword=by_keyword)

    def taken(name: str, value: Any) -> Any:
        may_be_a_result = capture.IS_LEGACY and name in interface.state
        return tensors.own_copy(value, device).realize() if may_be_a_result else value.to(device)

    def positional(*values: Any) -> Any:
        return returned(function(dict(zip(arguments, map(taken, arguments, values)))), by_keyword=by_keyword)

    jit = capture.capture(positional, list(arguments.values()), list(arguments) if by_keyword else None, flags or {})
    return Traced(jit, arguments)
