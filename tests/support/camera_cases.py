"""Random settings for `images=`, and what OpenCV makes of them."""

import numpy as np

from scons_tinygrad.formats import images

from . import cameras
from .graphs import Graph

FITS = ("stretch", "letterbox", "crop", "warp")


TILTED = np.array([[2.1, 0.3, -9], [-0.2, 1.9, 4], [0.001, 0.002, 1]], np.float32)


LEVELS = 1.6  # OpenCV rounds to bytes after decoding, after graying and after resizing


def random_settings(random, form, fit, channels=None):
    """With the size of the model's picture."""
    width, height = (int(side) * (2 if form in images.YUV_FORMATS else 1) for side in random.integers(9, 70, 2))
    orders = [order for order in images.CHANNELS if order != "luma" or form in images.YUV_FORMATS]
    settings = {
        "camera": (width, height),
        "format": form,
        "fit": fit,
        "channels": channels or str(random.choice(orders)),
    }
    count = 1 if settings["channels"] in ("gray", "luma") else 3
    for key in ("mean", "std", "pad"):
        if random.random() < 0.6:
            settings[key] = random.integers(1, 255, count).tolist()
    if fit in ("stretch", "crop"):
        settings.pop("pad", None)
    if random.random() < 0.5:
        stride = width * images.PIXEL_BYTES[form] + int(random.integers(1, 9))
        chroma = {"uv_offset": stride * height + 7} if form == "nv12" else {}
        settings["layout"] = {"stride": stride, "size": 2 * stride * height + 7, **chroma}
    return settings, tuple(random.integers(5, 80, 2).tolist())


def check_against_opencv(run, pairs, channels=None):
    """`run` builds a model with the given `images`, and calls it."""
    random, graph, declared, feeds, expected = np.random.default_rng(len(pairs)), Graph(), {}, {}, {}
    for number, (form, fit) in enumerate(pairs):
        name, (settings, size) = f"{form}_{fit}", random_settings(random, form, fit, channels)
        frame = cameras.encoded(cameras.photograph(settings["camera"]), form)
        declared[name], feeds[name] = settings, cameras.laid_out(frame, settings)
        feeds |= {f"{name}_matrix": TILTED} if fit == "warp" else {}
        expected[name] = cameras.by_opencv(frame, settings, size, TILTED)
        if number % 3:
            graph.output(graph.op("Identity", graph.input((1, *expected[name].shape), name)), f"{name}_seen")
        else:
            given = graph.input((1, *size[::-1], len(expected[name])), name)
            graph.output(graph.op("Transpose", given, perm=[0, 3, 1, 2]), f"{name}_seen")
    seen = run(graph.model(), declared, feeds)
    for name, settings in declared.items():
        mean, std = (np.reshape(settings.get(key, usual), (-1, 1, 1)) for key, usual in (("mean", 0), ("std", 1)))
        apart = seen[f"{name}_seen"][0] * std + mean - expected[name]
        assert np.abs(apart).max() < LEVELS and abs(apart.mean()) < 0.4, settings


def check_luma(run):
    check_against_opencv(run, list(zip(images.YUV_FORMATS * 2, (*FITS, "letterbox", "stretch"))), "luma")
