"""What a tensor's history says of how closely it can be checked."""

from dataclasses import dataclass

import numpy as np

from ..formats.precision import Precision

_FP32_TRIALS = 4
QUIET_TRIALS = 8  # those after them have louder noise, which finds the ties of fp16
SILENT_TRIAL = 2 * QUIET_TRIALS  # it only rounds, which makes neighbours equal that noise would keep apart


@dataclass(frozen=True)
class Lineage:
    """What a tensor has been through."""

    precision: Precision = Precision.FP32  # the coarsest
    jumps: bool = False  # a decision, such as a rank or a threshold, so that a small error can become a large one
    ranks: bool = False  # a decision that gives an index, to which a neighbour is no nearer than any other
    requantised: bool = False  # a second quantiser
    sampled: bool = False  # an image that is read at computed coordinates
    rounded: bool = False  # a Cast to bfloat16 or to a float of 8 bits, which tips over as a quantiser does

    @property
    def has_steps(self) -> bool:
        return self.jumps or self.precision is Precision.INT8

    @property
    def trials(self) -> int:
        if self.precision is Precision.FP32:
            return QUIET_TRIALS if self.rounded else _FP32_TRIALS
        return SILENT_TRIAL + 1 if self.jumps and self.precision.has_16_bits else QUIET_TRIALS

    def __or__(self, other: "Lineage") -> "Lineage":
        coarser = max(self.precision, other.precision, key=list(Precision).index)
        return Lineage(
            coarser,
            self.jumps or other.jumps,
            self.ranks or other.ranks,
            self.requantised or other.requantised,
            self.sampled or other.sampled,
            self.rounded or other.rounded,
        )


def is_quantised(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.itemsize <= 2
