"""The geometry of a warp over an NV12 camera frame."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from .frames import Frame
from .words import Word

if TYPE_CHECKING:
    from .manifest import Interface

NEUTRAL_CHROMA = 128


class Form(Word):
    """Of a warp that is called by keyword, and keeps no queue."""

    PAIR = "pair"  # two cameras' planes
    STACKED = "stacked"  # the same, from one array of both frames and one of both matrices, all on the device
    LUMA = "luma"


class View(NamedTuple):
    """The inputs that hold one camera's frame and matrix."""

    frame: str
    matrix: str
    row: int | None = None  # if they hold other cameras' too


_VIEWS: dict[str, tuple[View, ...]] = {
    Form.PAIR: (View("frame", "tfm"), View("big_frame", "big_tfm")),
    Form.STACKED: (View("input_frame", "M_inv", 0), View("input_frame", "M_inv", 1)),
    Form.LUMA: (View("input_frame", "M_inv"),),
}


@dataclass(frozen=True)
class Warp:
    frame: Frame
    width: int
    height: int
    border: int | None = None  # None clamps to the image
    frame_skip: int | None = None  # None keeps no queue
    form: str | None = None  # None is called by position: with queues, or else for luma alone

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> Warp:
        """As in a manifest, to which a later release may have added keys."""
        frame = Frame(*(record["frame"][item.name] for item in fields(Frame)))
        return Warp(frame, **{item.name: record[item.name] for item in fields(Warp)[1:] if item.name in record})

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key != "form"}

    @property
    def views(self) -> tuple[View, ...]:
        if self.form:
            return _VIEWS[self.form]
        return (View("frame", "M"), View("big_frame", "big_M"))[: 1 if self.frame_skip is None else 2]

    @property
    def is_luma(self) -> bool:
        return len(self.views) == 1

    @property
    def planes_shape(self) -> tuple[int, int, int]:
        return 6, self.height // 2, self.width // 2

    def interface(self, device: str) -> Interface:
        """The inputs and the outputs are in call order."""
        from .manifest import Interface, TensorSpec  # which a build with nothing to do has no time to import

        def pixels(name: str, *shape: int) -> TensorSpec:
            return TensorSpec(name, shape, "uint8", device)

        def inputs_of(view: View) -> tuple[TensorSpec, ...]:
            return pixels(view.frame, self.frame.size), TensorSpec(view.matrix, (3, 3), "float32", "NPY")

        first, count = self.views[0], len(self.views)
        if self.is_luma:
            return Interface(inputs_of(first), (pixels("luma", 1, self.width * self.height),), {})
        warped = (pixels("warped", count, *self.planes_shape),)
        if self.form == Form.STACKED:
            matrices = TensorSpec(first.matrix, (count, 3, 3), "float32", device)
            return Interface((pixels(first.frame, count, self.frame.size), matrices), warped, {})
        if self.frame_skip is None:
            return Interface(tuple(spec for view in self.views for spec in inputs_of(view)), warped, {})
        planes, *plane = self.planes_shape
        queue = (planes * (self.frame_skip + 1), *plane)
        inputs: list[TensorSpec] = []
        outputs = []
        for prefix, view in zip(("", "big_"), self.views):
            inputs += [pixels(f"{prefix}queue", *queue), *inputs_of(view)]
            outputs += [pixels(f"new_{prefix}queue", *queue), pixels(f"{prefix}pair", 1, 2 * planes, *plane)]
        return Interface(tuple(inputs), tuple(outputs), {"queue": "new_queue", "big_queue": "new_big_queue"})
