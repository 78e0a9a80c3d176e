"""What the kernels for RoiAlign share."""

from pathlib import Path

from ..ir.combiner import Combiner
from ..ir.detection import PoolRegions
from ..plan.views import View
from . import c_text


def header(pool: PoolRegions, image: View, channels: int) -> str:
    sizes = {
        "REAL": c_text.element_type(image.dtype),
        "SAMPLES": pool.samples,
        "LARGEST": int(pool.combiner is Combiner.MAXIMUM),
        "CHANNELS": channels,
        **dict(zip(("ROWS", "COLUMNS", "ROW_STRIDE", "COLUMN_STRIDE"), (*image.shape[1:3], *image.strides[1:3]))),
    }
    return c_text.with_sizes(Path(__file__).with_name("regions.h"), sizes)


def lines(pool: PoolRegions, image: View, regions: View, batches: View, pointers: tuple[str, ...]) -> list[str]:
    """They pool the variable `bin` from `channel` on. `pointers` are to the result, and then to the three operands."""
    (target, pixels, places, numbers), (rows, columns) = pointers, pool.bins
    top, left, height, width = (
        f"{places}[region * {regions.strides[0]} + {end * regions.strides[1]}]" for end in range(4)
    )
    return [
        f"int region = bin / {rows * columns};",
        f"int batch = within({numbers}[region * {batches.strides[0]}], 0, {image.shape[0] - 1});",
        f"Samples down = samples_of({top}, {height}, bin / {columns} % {rows}, ROWS);",
        f"Samples across = samples_of({left}, {width}, bin % {columns}, COLUMNS);",
        f"__auto_type plane = {pixels} + batch * {image.strides[0]} + channel * {image.strides[3]};",
        f"pool_bin({target} + bin * {image.shape[3]} + channel, plane, down, across);",
    ]


def flops(pool: PoolRegions, output: View) -> int:
    return output.size * 8 * (pool.samples or 2) ** 2
