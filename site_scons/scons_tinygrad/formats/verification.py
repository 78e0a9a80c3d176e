"""A manifest's `verification` and `vectors`. They stay dictionaries, and so keep the keys of a later release."""

from typing import TypedDict

TRIALS = "the trials with noise"  # a key of `left_out`, whose other keys are the titles of samples


class Verification(TypedDict, total=False):
    """Empty until the artifact is verified. Its dictionaries are by output, but for `left_out`."""

    reference: str | None
    rule: str
    tolerance: float
    errors: dict[str, float]
    samples: int
    known_good: bool
    checked_on_host: bool
    checked_on_target: bool
    # Version 0.1.0 wrote none of these:
    unchecked: str | None  # why
    given: dict[str, float]  # the build file's tolerances
    share_of_limit: dict[str, float]
    precision: dict[str, str]
    fp16_cost: dict[str, float]
    left_out: dict[str, str]  # a sample's title, and why
    unseen: list[str]  # the outputs that would pass with their values halved
    layers_checked: int  # on one sample, each from the artifact's own values
    tipped: list[str]  # the titles of the samples on which some outputs passed only layer by layer
    failed_with_winograd: bool  # and so was built again without


class StoredValues(TypedDict):
    data: str  # base64
    dtype: str
    stride: int


class StoredBound(StoredValues):
    limits: str | float  # base64, or one for all the values
    tolerance: float | None
    spare_share: float
    averaged: list[int]


class ScaledValues(StoredValues):
    scale: float


class Vector(TypedDict, total=False):
    seed: int
    kind: str
    sizes: dict[str, int]  # of the dimensions that have ranges
    bounds: dict[str, list[StoredBound]]
    # Version 0.1.0 wrote these in place of the last two:
    outputs: dict[str, ScaledValues]
    rule: str
    tolerance: float
