"""The kernel that makes a model's picture of a camera's frame, in one pass."""

from pathlib import Path

import numpy as np

from ...compiler.ir.dtypes import FLOAT, INT32
from ...compiler.ir.pictures import Fitted, Taps, YuvRule, components_of, gray_shares
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.views import View
from ...formats.images import YUV_FORMATS, Image
from .clang import Machine
from .kernel import Kernel, lanes_for

_WORD_BYTES = 4
_WORK_PER_PIXEL = 200


def has_kernel(image: Image) -> bool:
    return image.frame.stride >= _WORD_BYTES


def fit(fitted: Fitted, output: View, frame: View, machine: Machine) -> KernelCall:
    """Converts, resizes and normalises a frame into an output whose rows are contiguous."""
    image, (across, down) = fitted.image, fitted.taps
    kernel, (channels, height, width) = Kernel(lanes_for(len(across.weights), machine.lanes)), output.shape
    rule, has_two_planes = YuvRule.of(image), bool(image.frame.uv_offset)
    kernel.include(
        Path(__file__).with_name("camera.h"),
        WIDTH=width,
        LEFT=across.before,
        COLUMNS=len(across.weights),
        TOP=down.before,
        ROWS=len(down.weights),
        CHANNELS=channels,
        CHANNEL_STRIDE=output.strides[0],
        COMPONENTS=len(components_of(image)),
        WORD_OF="0" if image.has_one_component else "(component > 0)" if has_two_planes else "right",
        IS_YUV=int(image.format in YUV_FORMATS and not image.has_one_component),
        IS_BGR=int(image.channels == "bgr"),
        BLACK=rule.black,
        LUMA_GAIN=_floats(rule.luma_gain),
        U_GAINS=_floats(*rule.u_gains),
        V_GAINS=_floats(*rule.v_gains),
        GRAY_SHARES=_floats(*gray_shares()),
        MEANS=_floats(*image.mean),
        SCALES=_floats(*1 / np.array(image.std)),
        PADDING=_floats(*fitted.padding),
    )
    tables = *_words(image, across), across.weights, _rows(image, down), down.weights
    target = kernel.pointer(output, written=True)
    pointers = [kernel.pointer(view) for view in (frame, *map(View.of, tables))]
    taps = across.weights.size * down.weights.size
    with kernel.split_into_tasks("row", height, taps * _WORK_PER_PIXEL) as row:
        kernel.call("fit_row", row - "TOP", target + row * output.strides[1], *pointers)
    return kernel.finish(label("camera", *output.shape), taps * 30 * channels)


def _floats(*numbers: float) -> str:
    return ", ".join(f"{float(FLOAT.type(number)).hex()}f" for number in numbers)


def _words(image: Image, across: Taps) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets of the two words that hold all that a pixel needs of a row, and each byte's shift."""
    places = np.array([own.first + across.places // own.columns * own.step for own in components_of(image)])
    component, right = np.indices(places.shape[:2])
    word_of = (component > 0).astype(int) if image.frame.uv_offset else right * (not image.has_one_component)
    starts = np.array([places[word_of == word].min(0, initial=image.frame.stride - _WORD_BYTES) for word in (0, 1)])
    return starts.astype(INT32), (8 * (places - starts[word_of])).astype(INT32)


def _rows(image: Image, down: Taps) -> np.ndarray:
    """Returns, for each of the two words, the offsets at which its upper and its lower row start."""
    first, *_, last = components_of(image) * 2
    return np.array([own.plane + down.places // own.rows * image.frame.stride for own in (first, last)], INT32)
