"""The cameras that a release supports. Every one gets its warps, whichever the build machine has."""

Size = tuple[int, int]
CAMERAS: tuple[Size, ...] = ((1928, 1208), (1344, 760))


def driving_warp(camera: Size) -> str:
    return f"warp_{camera[0]}x{camera[1]}_tinygrad.pkl"


def luma_warp(camera: Size) -> str:
    return f"dm_{driving_warp(camera)}"


def centred_view(camera: Size, size: Size, share: float) -> list[list[float]]:
    """The matrix of a view of the middle `share` of the frame's width. A car's comes from its calibration."""
    scale = share * camera[0] / size[0]
    return [[scale, 0, (camera[0] - scale * size[0]) / 2], [0, scale, (camera[1] - scale * size[1]) / 2], [0, 0, 1]]
