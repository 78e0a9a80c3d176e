"""Puts cameras' frames in the place of some of a model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import Error, choices
from ...formats.images import Fit, Image, matrix_name
from ..ir import dtypes, formulas, functions, pictures, tensors
from ..ir.dtypes import FLOAT, UINT8
from ..ir.graph import Value, coming_from


@dataclass(frozen=True)
class Fed:
    inputs: dict[str, Value]  # what the caller gives
    pictures: dict[str, Value]  # what the model gets in place of each frame
    images: dict[str, Image]


def fed(inputs: Mapping[str, Value], images: Mapping[str, Image]) -> Fed:
    for name in images.keys() - inputs.keys():
        raise Error(f"images names {name!r}, which is not an input. {choices(name, inputs)}")
    found = Fed({}, {}, {})
    for name, value in inputs.items():
        if name not in images:
            found.inputs[name] = value
            continue
        found.images[name] = image = images[name].feeding(name, value.shape, value.dtype.name)
        found.inputs[name] = Value((image.size,), UINT8)
        with coming_from([name]):
            frames = _by_camera(found.inputs[name], image, (image.frame.size,))
            if image.fit != Fit.WARP:
                seen = [pictures.Fitted(image)(frame) for frame in frames]
            elif matrix_name(name) in inputs:
                raise Error(f"it has an input {matrix_name(name)!r}, as the warp of {name!r} does. Rename that.")
            else:
                found.inputs[matrix_name(name)] = matrices = Value(image.matrix_shape, FLOAT)
                seen = [pictures.warped(image, *pair) for pair in zip(frames, _by_camera(matrices, image, (3, 3)))]
            stacked = tensors.concat([_like(value, picture, image) for picture in seen], 0)
            found.pictures[name] = tensors.reshape(stacked, value.shape)
    return found


def _by_camera(whole: Value, image: Image, shape: tuple[int, ...]) -> list[Value]:
    rows = whole.shape[0] // image.cameras
    return [
        tensors.reshape(tensors.cut(whole, 0, start, start + rows), shape) for start in range(0, whole.shape[0], rows)
    ]


def _like(taken: Value, picture: Value, image: Image) -> Value:
    if taken.dtype.kind != "f":
        picture = formulas.nearest(functions.clamp(picture, *dtypes.extremes(taken.dtype)))
    picture = picture.convert(taken.dtype)
    return tensors.move_axis(picture, 0, -1) if image.channels_last else picture
