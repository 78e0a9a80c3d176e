"""A matrix product that has been planned, and can still be merged with other work before its kernel is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.expr import Expr
from ...compiler.ir.extents import Extent
from ...compiler.ir.layers import Standardise
from ...compiler.plan.views import View
from .addresses import VECTOR_LANE
from .matrices import Matrix
from .norms import finished_statistics
from .reader import Produced, in_registers
from .results import ALONG, Finish, PartialSums, Results
from .weights import Weights

SECOND_SUMS = in_registers()


class Columns(NamedTuple):
    """Picks columns of a right operand: runs of `run`, which start at `start` and after every `period`."""

    source: Matrix | Weights
    start: int = 0
    run: int = 0  # 0 if there is only one
    period: int = 0

    def at(self, column: Expr) -> Expr:
        return self.start + (column // self.run * self.period + column % self.run if self.run else column)

    @property
    def are_in_panels(self) -> bool:
        """Returns whether a lane can read any one column as quickly as any other."""
        return self.are_packed or (isinstance(self.source, Matrix) and self.source.codes is not None)

    @property
    def are_packed(self) -> bool:
        return isinstance(self.source, Weights) and self.source.are_packed


@dataclass(frozen=True)
class Product:
    """With two right operands, a formula has the first one's sum as None, and the other's as SECOND_SUMS."""

    kind: str
    left: Matrix
    rights: tuple[Columns, ...]
    results: tuple[Results, ...]
    dtype: np.dtype  # of the left operand. The right one's is the same, or int8 with bytes of either sign
    end: Extent | None = None  # at which the sums stop
    norm: Standardise | None = None  # whose statistics of the left operand's rows the formulas read

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.results[0].sizes

    def views_read(self) -> Iterator[View]:
        matrices = (self.left, *(own.source for own in self.rights if isinstance(own.source, Matrix)))
        formulas = [
            *(own.formula for own in matrices),
            *(x for own in self.results for x in (own.formula, own.condition)),
        ]
        yield from (view for formula in formulas if formula for view in formula.views if view)
        yield from (term.length for term in (self.end.terms if self.end else ()))

    def write(self, finish: Finish, partial: PartialSums) -> None:
        """Stores a tile's results. A row of `partial` has the columns of each right operand in turn."""

        def produced() -> Produced:
            width = partial.columns // len(self.rights)
            found: Produced = {
                key: partial.total(f"total{side}", side * width + ALONG, finish.lanes)[VECTOR_LANE]
                for side, key in enumerate((None, SECOND_SUMS.storage)[: len(self.rights)])
            }
            return found | finished_statistics(partial, self.norm, self.left.sizes[2]) if self.norm else found

        finish.write(produced)
