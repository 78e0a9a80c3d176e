"""Windowed operators written tap by tap, as ONNX defines them, for inputs on which onnxruntime is no reference."""

import numpy as np


def _settings(rank, strides=None, dilations=None, pads=None):
    pads = np.array(pads or [0] * 2 * rank)
    return np.array(strides or [1] * rank), np.array(dilations or [1] * rank), pads[:rank], pads[rank:]


def _pixels_of(tap, extent, strides, dilations):
    starts = np.multiply(tap, dilations)
    return (..., *map(slice, starts, starts + (np.array(extent) - 1) * strides + 1, strides))


def max_pool(image, size, **settings):
    strides, dilations, before, after = _settings(len(size), **settings)
    padded = np.pad(image, [(0, 0), (0, 0), *zip(before, after)], constant_values=-np.inf)
    extent = (padded.shape[2:] - (np.array(size) - 1) * dilations - 1) // strides + 1
    return np.max([padded[_pixels_of(tap, extent, strides, dilations)] for tap in np.ndindex(*size)], 0)


def overlapped(blocks, **settings):
    """Adds up (batch, channel, *size, *extent)."""
    rank = blocks.ndim // 2 - 1
    size, extent = blocks.shape[2:-rank], blocks.shape[-rank:]
    strides, dilations, before, after = _settings(rank, **settings)
    sides = (np.array(extent) - 1) * strides + (np.array(size) - 1) * dilations + 1
    image = np.zeros((*blocks.shape[:2], *sides), blocks.dtype)
    with np.errstate(invalid="ignore"):
        for tap in np.ndindex(*size):
            image[_pixels_of(tap, extent, strides, dilations)] += blocks[:, :, *tap]
    return image[..., *map(slice, before, sides - after)]


def transposed_conv(image, weights, group, **settings):
    (batch, channels, *sides), (_, filters, *size) = image.shape, weights.shape
    pixels = image.reshape(batch, group, channels // group, 1, 1, -1)
    with np.errstate(invalid="ignore"):
        blocks = (pixels * weights.reshape(group, channels // group, filters, -1, 1)).sum(2)
    return overlapped(blocks.reshape(batch, group * filters, *size, *sides), **settings)
