"""Measures the finished artifact against the float model, on the frames that calibration never saw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import Error
from ..formats import quantisation
from ..formats.manifest import CHECKS, Interface, Trouble
from ..formats.quantisation import Quantisation
from ..job import Job
from ..verify import padding, relative_error
from ..verify.samples import Arrays
from . import variants
from .board import Board, Topic

if TYPE_CHECKING:
    from ..quantise.frames import Run
    from ..runtime.model import Model


@dataclass(frozen=True)
class Promise:
    """What the quantise phase leaves for the later ones, of one entry."""

    record: Quantisation  # without the errors
    held_back: list[Run]


def kept_from_halves(job: Job, board: Board) -> frozenset[str]:
    if not job.request.measures_error:
        return frozenset()
    return quantisation.kept_from_halves(board.wait_for(Topic.PROMISES)[job.request.variant.entry].record)


def measured_outputs(interface: Interface) -> list[str]:
    """State that no call returns is judged by what it does to the results, unless another entry reads it."""
    own = [spec.name for spec in interface.outputs if not spec.name.startswith("scons-tinygrad/")]
    inner = set(interface.variant.hidden).intersection(interface.state.values())
    return [name for name in own if name not in inner] or own


def checked(job: Job, promise: Promise, models: Sequence[Model]) -> Quantisation:
    """Returns the record with its errors. There is a padded model for each of the entry's sizes."""
    from ..verify.reference.engines import Unavailable

    try:
        errors = _errors(job, promise.held_back, models)
    except Unavailable:
        if promise.record["limits"]:
            raise
        errors = {}  # a model need not take seeded inputs
    for name, limit in promise.record["limits"].items():
        if errors[name] > limit:
            raise Error(
                f"output {name!r} is {errors[name]:.2g} from the float model's on "
                f"{quantisation.measured_on(promise.record)}, over its max_error of {limit:g}, and keeping products in "
                "float did not mend that. Raise `max_error`, or build a float32 model without a lower precision."
            )
    return promise.record | {"errors": {name: float(f"{error:.3g}") for name, error in errors.items()}}


def _errors(job: Job, runs: Sequence[Run], models: Sequence[Model]) -> dict[str, float]:
    from ..quantise.frames import frames_in, outputs_over
    from ..verify.reference import engines, plain, skeleton

    interface, sums = models[0]._interface, list[relative_error.FrameSums]()
    exact = plain.opened(skeleton.read(job.float_model, job.request.cut), engines.ONNXRUNTIME, interface.images)

    def artifact(variant: int, inputs: Arrays) -> Arrays:
        return _without_padding(models[variant](inputs), models[variant]._interface)

    for run in runs:
        for actual, expected in zip(outputs_over(run, artifact), outputs_over(run, lambda _, inputs: exact(inputs))):
            variants.report(job, f"measuring the error on frame {len(sums) + 1} of {len(frames_in(runs))}")
            sums.append(relative_error.sums_of(actual, expected, measured_outputs(interface)))
    models[0].reset()
    return relative_error.errors_of(sums)


def _without_padding(outputs: Arrays, interface: Interface) -> Arrays:
    for check, fails in zip(interface.checks, outputs.get(CHECKS, ())):
        if fails and check.trouble != Trouble.CAPACITY:
            raise Error(f"on a frame that was held back, {check.complaint}")
    return padding.trimmed(outputs, interface.outputs)
