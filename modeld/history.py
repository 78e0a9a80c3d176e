"""The policy's memory: the last five seconds at the frame rate, shown to it at 5 Hz."""

import numpy as np

from .constants import DESIRES, FEATURES, FRAME_SKIP, POLICY_ROWS


class History:
    def __init__(self) -> None:
        self.features = np.zeros((POLICY_ROWS * FRAME_SKIP, FEATURES), np.float32)
        self.desires = np.zeros((POLICY_ROWS * FRAME_SKIP, DESIRES), np.float32)

    def push(self, features: np.ndarray, desire: np.ndarray) -> dict[str, np.ndarray]:
        for rows, newest in ((self.features, features), (self.desires, desire)):
            rows[:-1], rows[-1] = rows[1:], newest
        return {
            "features_buffer": self.features[None, FRAME_SKIP - 1 :: FRAME_SKIP],
            # A desire lasts one frame, and skipping rows would miss it.
            "desire_pulse": self.desires.reshape(1, POLICY_ROWS, FRAME_SKIP, DESIRES).max(axis=2),
        }
