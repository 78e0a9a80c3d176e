"""Measures how far the stand-in is from the float model, with any choice of layers replaced."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..verify import relative_error
from ..verify.relative_error import FrameSums
from .calibration import InParallel
from .frames import Run, outputs_over
from .rewriting import Replacement
from .stand_in import StandIn


class Gauge:
    """The float model's results wait in `folder`, since a language model's would not fit in memory."""

    def __init__(
        self, stand_in: StandIn, runs: Sequence[Run], tensors: Sequence[str], folder: Path, in_parallel: InParallel
    ) -> None:
        self._stand_in, self._runs, self._tensors = stand_in, runs, tensors
        self._folder, self._in_parallel = folder, in_parallel
        folder.mkdir(parents=True, exist_ok=True)
        call = stand_in.opened({}, tensors)

        def keep(number: int) -> None:
            for step, outputs in enumerate(outputs_over(runs[number], call)):
                np.savez(self._file(number, step), *(outputs[name] for name in tensors))

        list(in_parallel(keep, range(len(runs))))

    def _file(self, number: int, step: int) -> Path:
        return self._folder / f"{number}_{step}.npz"

    def sums(self, replacements: Mapping[str, Replacement]) -> list[FrameSums]:
        call = self._stand_in.opened(replacements, self._tensors)

        def of_run(number: int) -> list[FrameSums]:
            found = []
            for step, outputs in enumerate(outputs_over(self._runs[number], call)):
                with np.load(self._file(number, step)) as stored:
                    expected = dict(zip(self._tensors, stored.values()))
                found.append(relative_error.sums_of(outputs, expected, self._tensors))
            return found

        return list(itertools.chain(*self._in_parallel(of_run, range(len(self._runs)))))
