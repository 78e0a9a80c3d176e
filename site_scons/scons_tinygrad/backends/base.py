"""What a job needs of a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..cache.kernels import KernelCache
    from ..compiler.ir.graph import Graph
    from ..formats.manifest import Interface, Target
    from ..program import Program
    from ..program.call_form import CallForm
    from ..program.file import Kernels
    from .tinygrad.tracing import Traced


class Optimised(NamedTuple):
    """One variant of an artifact, after the passes that every back end gets."""

    graph: Graph
    interface: Interface
    form: CallForm


class Backend(Protocol):
    writes_its_own_kernels: bool  # or else tinygrad does. It is settled once `plan` has run
    caches: list[KernelCache]  # for their counts

    def target(self) -> Target: ...

    def plan(self, variants: Sequence[Optimised]) -> Program:
        """Runs the back end's own passes, and chooses the kernels and their memory."""

    def compile(self, program: Program) -> Kernels | list[Traced]:
        """Returns the kernels for our C runtime or, where tinygrad drives the device, a TinyJit for each variant."""

    def emulate(self, program: Program) -> Any:
        """Returns what runs on this machine in place of the kernels, or None if they can run here themselves."""

    def tune(self, variants: Sequence[Optimised]) -> None:
        """Times other kernels on the device, and sends the fastest as events for the tuning record."""
