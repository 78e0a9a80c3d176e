"""OpenCL kernels that are right for any workgroup size, as a thneed's must be."""

from typing import Any

from tinygrad.codegen.opt import Opt, OptOps, heuristic
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.renderer.cstyle import OpenCLRenderer
from tinygrad.uop.ops import AxisType

_ROW_WIDTHS = (8, 10, 5, 4)
_SHARING_ROWS = (4, 3, 2)
_LONGEST_UNROLL = 7
_tinygrads_own = heuristic.hand_coded_optimizations


class PortableOpenCLRenderer(OpenCLRenderer):
    has_shared = False
    shared_max = 0

    def __init__(self, target: Any) -> None:
        # Done here, because each of tinygrad's helper processes makes a renderer of its own.
        super().__init__(target)
        heuristic.hand_coded_optimizations = _optimize


def _optimize(kernel: Scheduler) -> Scheduler:
    options = _register_tile(kernel) if isinstance(kernel.ren, PortableOpenCLRenderer) else None
    if options is None:
        return _tinygrads_own(kernel)
    for option in options:
        kernel.apply_opt(option)
    return kernel


def _register_tile(kernel: Scheduler) -> tuple[Opt, ...] | None:
    """With no workgroup to share reads, a work item takes a wider tile of a convolution than tinygrad gives it."""
    axes = kernel.axes_of(AxisType.GLOBAL)
    if len(axes) < 2 or len(kernel.reduceops) != 1 or not kernel.unrollable_dims:
        return None
    width = next((width for width in _ROW_WIDTHS if kernel.full_shape[axes[-1]] % width == 0), None)
    if width is None:
        return None
    options = [Opt(OptOps.UPCAST, axes[-1], width)]
    reads = [index.src[1].get_idx().backward_slice_with_self for index in kernel.bufs]
    if any(kernel.rngs[axes[-1]] in read and kernel.rngs[axes[0]] not in read for read in reads):
        if len(kernel.unrollable_dims) > 1:
            return None  # a dense window, whose bounds checks a wide tile would multiply
        options += [
            Opt(OptOps.UPCAST, axes[0], rows) for rows in _SHARING_ROWS if kernel.full_shape[axes[0]] % rows == 0
        ][:1]
    if kernel.full_shape[kernel.unrollable_dims[-1]] <= _LONGEST_UNROLL:
        options.append(Opt(OptOps.UNROLL, len(kernel.unrollable_dims) - 1, 0))
    return (*options, Opt(OptOps.NOLOCALS))
