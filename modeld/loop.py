"""One step of the robot: warp, vision, history, policy and driver monitoring."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import scons_tinygrad

from . import cameras, constants
from .history import History

MODELS = ("driving_vision", "driving_policy", "dmonitoring_model")


class Loop:
    def __init__(self, folder: Path, camera: cameras.Size, threads: int | None = None) -> None:
        def load(name: str) -> Any:
            return scons_tinygrad.load(folder / name, threads=threads)

        self.warp, self.luma_warp = load(cameras.driving_warp(camera)), load(cameras.luma_warp(camera))
        self.vision, self.policy, self.monitor = (load(f"{name}_tinygrad.pkl") for name in MODELS)
        if "hidden_state" not in self.vision.slices:
            raise scons_tinygrad.Error(
                f"{folder}: driving_vision has no hidden_state slice for the policy. Use a matching pair."
            )
        self.road, self.wide = (
            np.array(cameras.centred_view(camera, constants.DRIVING_SIZE, share), np.float32) for share in (0.5, 1)
        )
        self.cabin = np.array(cameras.centred_view(camera, constants.MONITORING_SIZE, 0.75), np.float32)
        self.history = History()
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def step(
        self, frame: np.ndarray, wide_frame: np.ndarray, cabin_frame: np.ndarray, desire: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The warped images stay on the device. On a GPU, a warp's time therefore shows in the stage after it."""
        with self._timed("warp"):
            warped = self.warp.tensors(frame=frame, M=self.road, big_frame=wide_frame, big_M=self.wide)
        with self._timed("vision"):
            outputs = _named("vision", self.vision, self.vision(img=warped["pair"], big_img=warped["big_pair"]))
        with self._timed("history"):
            past = self.history.push(outputs["vision.hidden_state"], desire)
        with self._timed("policy"):
            outputs |= _named(
                "policy", self.policy, self.policy(past, traffic_convention=np.array([[1, 0]], np.float32))
            )
        with self._timed("monitoring warp"):
            luma = self.luma_warp.tensors(frame=cabin_frame, M=self.cabin)["luma"]
        with self._timed("monitoring"):
            return outputs | _named(
                "monitoring", self.monitor, self.monitor(input_img=luma, calib=np.zeros((1, 3), np.float32))
            )

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage].append(time.perf_counter() - start)


def _named(prefix: str, model: Any, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    row = next(iter(outputs.values()))[0]
    parts = {name: row[part] for name, part in model.slices.items() if name != "pad"} or outputs
    return {f"{prefix}.{name}": values for name, values in parts.items()}
