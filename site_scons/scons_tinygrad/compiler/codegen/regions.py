"""What the kernels for RoiAlign share."""

from collections.abc import Sequence
from pathlib import Path

from ..ir.combiner import Combiner
from ..ir.detection import PoolRegions
from ..plan.views import View
from . import c_text
from .builder import Builder
from .expr import Call, Expr


def header(pool: PoolRegions, image: View, channels: int) -> str:
    sizes = {
        "REAL": c_text.element_type(image.dtype),
        "SAMPLES": pool.samples,
        "LARGEST": int(pool.combiner is Combiner.MAXIMUM),
        "CHANNELS": channels,
        **dict(zip(("ROWS", "COLUMNS", "ROW_STRIDE", "COLUMN_STRIDE"), (*image.shape[1:3], *image.strides[1:3]))),
    }
    return c_text.with_sizes(Path(__file__).with_name("regions.h"), sizes)


def pool_bin(
    kernel: Builder, pool: PoolRegions, views: Sequence[View], pointers: Sequence[Expr], bin: Expr, channel: Expr
) -> None:
    """Pools one bin, from a channel on. `views` are the three operands, and `pointers` has the result before them."""
    (image, regions, batches), (target, pixels, corners, numbers), (rows, columns) = views, pointers, pool.bins
    region = kernel.let("region", bin // (rows * columns), "int")
    top, left, height, width = (corners[region * regions.strides[0] + end * regions.strides[1]] for end in range(4))
    batch = kernel.let("batch", Call("within", numbers[region * batches.strides[0]], 0, image.shape[0] - 1), "int")
    down = kernel.let("down", Call("samples_of", top, height, bin // columns % rows, "ROWS"), "Samples")
    across = kernel.let("across", Call("samples_of", left, width, bin % columns, "COLUMNS"), "Samples")
    plane = pixels + batch * image.strides[0] + channel * image.strides[3]
    kernel.call("pool_bin", target + bin * image.shape[3] + channel, plane, down, across)


def flops(pool: PoolRegions, output: View) -> int:
    return output.size * 8 * (pool.samples or 2) ** 2
