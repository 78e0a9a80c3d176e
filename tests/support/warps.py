"""The warps as the format describes them, in float64, and frames whose every part is distinct."""

import numpy as np

PADDING = 255


def frame(seed, camera, stride, uv_offset, size):
    """The bytes, and the Y, U and V planes in them."""
    (width, height), random = camera, np.random.default_rng(seed)
    luma = random.integers(0, 250, (height, width), np.uint8)
    u, v = (random.integers(low, low + 100, (height // 2, width // 2), np.uint8) for low in (0, 140))
    data = np.full(size, PADDING, np.uint8)
    for row in range(height):
        data[row * stride :][:width] = luma[row]
    for row in range(height // 2):
        data[uv_offset + row * stride :][:width] = np.stack([u[row], v[row]], axis=1).ravel()
    return data, (luma, u, v)


def sample(plane, matrix, size, border=None):
    y, x = np.indices(size[::-1])
    source = np.einsum("ij,jyx->iyx", np.asarray(matrix, np.float64), np.stack([x, y, np.ones_like(x)]))
    column, row = np.round(source[:2] / source[2])
    pixels = plane[row.clip(0, len(plane) - 1).astype(int), column.clip(0, plane.shape[1] - 1).astype(int)]
    if border is not None:
        pixels[(column < 0) | (row < 0) | (column >= plane.shape[1]) | (row >= len(plane))] = border
    return pixels


def driving(planes, matrix, size, border=None):
    luma = sample(planes[0], matrix, size, border)
    halved = np.array(matrix, np.float64)
    halved[:2, 2] /= 2
    halved[2, :2] *= 2
    chroma = [
        sample(plane, halved, (size[0] // 2, size[1] // 2), None if border is None else 128) for plane in planes[1:]
    ]
    return np.stack([luma[0::2, 0::2], luma[1::2, 0::2], luma[0::2, 1::2], luma[1::2, 1::2], *chroma])
