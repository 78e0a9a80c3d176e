"""The tinygrad back end: the graph as Tensor operations, from which tinygrad writes the kernels for any device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ...compiler.ir.interning import interned
from ...formats.artifact import Device, Extras
from ...runtime.tensor_bridge import bridge

if TYPE_CHECKING:
    from ...compiler.ir.graph import Graph
    from .writer import Writer


def writer_for(
    graph: Graph, device: str, extras: Extras, *, stores_halves: bool, uploaded: dict[int, Any] | None = None
) -> Writer:
    """Plain OpenCL need not have halves, which `stores_halves` then leaves out.

    Writers that are given the same `uploaded` share their weights.
    """
    # The verify phase needs only the session.
    from ...compiler.passes.keep_encoded import widen_encoded
    from .writer import Writer

    has_doubles, upload = device in (Device.CPU, Device.CUDA, Device.AMD), bridge().from_numpy
    if extras is not Extras.NONE:
        from ...adapter import arithmetic

        arithmetic.keep_exact_on(device)
        # Where tinygrad emulates halves, it reads those under 6e-5 as zero.
        stores_halves, has_doubles = (
            stores_halves and arithmetic.has_type(device, "half"),
            arithmetic.has_type(device, "double"),
        )
    if extras is Extras.ALL:
        from ...adapter.tensors import from_numpy as upload  # which schedules no copy

    def upload_once(array: np.ndarray, device: str) -> Any:
        if uploaded is None:
            return upload(array, device)
        if id(array := interned(array)) not in uploaded:
            uploaded[id(array)] = array, upload(array, device)
        return uploaded[id(array)][1]

    return Writer(
        widen_encoded(graph), device, stores_halves=stores_halves, has_doubles=has_doubles, upload=upload_once
    )
