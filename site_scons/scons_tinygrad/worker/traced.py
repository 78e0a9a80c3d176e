"""A captured JIT with its interface, ready to be written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..adapter import capture, tensors
from ..formats.manifest import TensorSpec
from .cpu import linker
from .session import Session


@dataclass
class Traced:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: dict[str, str]
    checkpoint: str | None = None
    slices: dict[str, slice] = field(default_factory=dict)
    jit: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)  # in the JIT's order

    def capture(
        self,
        session: Session,
        function: Callable[[dict[str, Any]], Any],
        stages: Sequence[linker.LinkedStage],
        *,
        by_keyword: bool,
    ) -> None:
        extras = linker.link_all(stages, session.clang) if session.optimizes else None
        if stages and session.checks_on_host:
            session.twins |= linker.twins_of(stages, session.host_clang)
        specs = sorted(self.inputs, key=lambda spec: spec.name) if by_keyword else self.inputs
        self.arguments = {
            spec.name: tensors.from_numpy(np.zeros(spec.shape, spec.dtype), spec.device) for spec in specs
        }
        names = list(self.arguments)

        def positional(*values: Any) -> Any:
            return function({name: value.to(session.device) for name, value in zip(names, values)})

        offsets = session.profile.arch != "portable"
        self.jit = capture.capture(
            positional, list(self.arguments.values()), names if by_keyword else None, offsets=offsets
        )
        if extras:
            self.jit.extras = extras
