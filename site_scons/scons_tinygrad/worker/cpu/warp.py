"""The camera warps as C: coordinates in vectors, then one byte fetched per pixel."""

import numpy as np

from ...formats.warp import NEUTRAL_CHROMA, Warp
from .clang import Machine
from .elementwise import map_elements
from .formula import Formula
from .kernel import Kernel, Step, ceiling, label, lanes_for
from .views import View

_WORK_PER_PIXEL = 24


def steps(warp: Warp, machine: Machine) -> list[Step]:
    inputs, outputs, _ = warp.tensors("CPU")
    views = {spec.name: View.new(spec.shape, np.dtype(spec.dtype), external=spec.name) for spec in (*inputs, *outputs)}
    if warp.frame_skip is None:
        return [
            _sample(
                warp, views["luma"].split((1, warp.height, warp.width)), views["frame"], views["M"], "luma", machine
            )
        ]
    found = []
    for prefix in ("", "big_"):
        queue, frame, matrix, new_queue = (
            views[name.format(prefix)] for name in ("{}queue", "{}frame", "{}M", "new_{}queue")
        )
        pair, kept = views[f"{prefix}pair"].split((2, *warp.planes_shape)), queue.shape[0] - 6
        newest = new_queue.narrow(0, kept, 6)
        if kept:
            found.append(map_elements(new_queue.narrow(0, 0, kept), Formula([queue.narrow(0, 6, kept)]), machine))
        found.append(_sample(warp, newest.narrow(0, 0, 4), frame, matrix, "planes", machine))
        found.append(_sample(warp, newest.narrow(0, 4, 2), frame, matrix, "chroma", machine))
        ends = new_queue.split((warp.frame_skip + 1, *warp.planes_shape)).narrow(0, 0, 2, warp.frame_skip)
        found.append(map_elements(pair, Formula([ends]), machine))
    return found


def _sample(warp: Warp, output: View, frame: View, matrix: View, kind: str, machine: Machine) -> Step:
    """`luma` is one whole plane, `planes` the four that luma is dealt into, and `chroma` is U and V."""
    planes, height, width = output.shape
    chroma, layout = kind == "chroma", warp.frame
    last_x, last_y = (side // (2 if chroma else 1) - 1 for side in (layout.width, layout.height))
    kernel = Kernel(lanes_for(width, machine.lanes))
    target, pixels, entries = kernel.pointer(output), kernel.pointer(frame), kernel.pointer(matrix)
    scales = (1, 1, 0.5, 1, 1, 0.5, 2, 2, 1) if chroma else (1,) * 9
    # Fused multiply-adds would round differently from one CPU to the next.
    kernel.add("{", "#pragma clang fp contract(off)")
    kernel.add(*(f"const float m{index} = {entries}[{index}] * {float(scale)}f;" for index, scale in enumerate(scales)))
    tasks = kernel.loop_over_tasks("row", height * (4 if kind == "planes" else 1), output.size * _WORK_PER_PIXEL)
    pitch, plane = (2, "row % 4") if kind == "planes" else (1, "0")
    kernel.add(
        f"long plane = {plane}, line = row / {pitch * pitch};",
        f"float y = line * {pitch} + plane % 2;",
        f"unsigned char *to = {target} + plane * {output.strides[0]} + line * {width};",
        f"int places[{width}];",
        f"for (int vector = 0; vector < {ceiling(width, kernel.lanes)}; vector++) {{",
        f"int column = MIN(vector * {kernel.lanes}, {width - kernel.lanes});",
        f"vec x = WIDEN((ivec){{{', '.join(str(lane * pitch) for lane in range(kernel.lanes))}}} "
        f"+ (int)(column * {pitch} + plane / 2));",
        "vec depth = m6 * x + m7 * y + m8;",
        # Adding and subtracting 1.5 * 2^23 rounds half to even. Larger values stay far outside the frame.
        "vec across = (m0 * x + m1 * y + m2) / depth + 12582912.0f - 12582912.0f;",
        "vec down = (m3 * x + m4 * y + m5) / depth + 12582912.0f - 12582912.0f;",
        # A NaN fails every comparison, so it becomes 0, or the border.
        f"ivec inside = (across >= 0) & (across <= {last_x}) & (down >= 0) & (down <= {last_y});",
        f"ivec left = __builtin_convertvector(at_most(choose(across > 0, across, 0), {last_x}), ivec);",
        f"ivec top = __builtin_convertvector(at_most(choose(down > 0, down, 0), {last_y}), ivec);",
        f"ivec place = top * {layout.stride} + left * {2 if chroma else 1} + {layout.uv_offset if chroma else 0};",
        f"STORE(int, places + column, {'place' if warp.border is None else 'place | ~inside'});",
        "}",
        "#pragma clang loop vectorize(disable) unroll_count(8)",
        f"for (long column = 0; column < {width}; column++) {{",
    )
    for index in range(planes if chroma else 1):
        fetch = f"{pixels}[places[column] + {index}]"
        outside = NEUTRAL_CHROMA if chroma else warp.border
        kernel.add(
            f"to[column + {index * output.strides[0]}] = "
            f"{fetch if warp.border is None else f'places[column] < 0 ? {outside} : {fetch}'};"
        )
    return kernel.finish(label(f"warp_{kind}", height, width), tasks, output.size * 14)
